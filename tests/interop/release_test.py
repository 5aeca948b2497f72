"""The late release of borrowed GPU memory, with CPU memory and a stream that the test controls."""

import threading
import types
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import torch
from absl.testing import absltest

from jtcoll._compat import dlpack
from jtcoll._interop import cuda, release

PATIENCE = 30


class Stream:
    cuda_stream = 8

    def __init__(self):
        self.marked, self.caught_up = threading.Event(), threading.Event()

    def mark(self):
        self.marked.set()
        return self.caught_up.is_set

    def record_event(self):
        return types.SimpleNamespace(query=self.mark())


def lend(borrowed, mark, stream):
    """Returns an event that is set when the loan's memory is released."""
    spare, released = torch.ones(1), threading.Event()
    weakref.finalize(spare, released.set)
    release.keep_until_done(borrowed, spare, mark, stream)
    return released


class ReleaseTest(absltest.TestCase):
    def check_held_until_caught_up(self, users, stream, released):
        self.assertFalse(stream.marked.wait(0.05))
        users.clear()
        self.assertTrue(stream.marked.wait(PATIENCE))
        self.assertFalse(released.wait(0.05))
        stream.caught_up.set()
        self.assertTrue(released.wait(PATIENCE))

    def test_memory_lent_to_torch_outlasts_every_view_and_the_stream(self):
        tensor, stream = dlpack.tensor_view(jnp.ones(16)), Stream()
        released = lend(tensor.untyped_storage(), Stream.mark, stream)
        users = [tensor.data[4:]]
        del tensor
        self.check_held_until_caught_up(users, stream, released)

    def test_memory_lent_to_jax_outlasts_the_array_and_the_stream(self):
        tensor, stream = torch.ones(16), Stream()
        released = lend(tensor, Stream.mark, stream)
        users = [dlpack.array_view(tensor, jax.devices("cpu")[0])]
        del tensor
        self.check_held_until_caught_up(users, stream, released)

    def test_a_failed_device_is_reported_and_later_loans_are_still_released(self):
        def fail(_):
            raise OSError("the device is lost")

        with self.assertLogs("jtcoll") as logs:
            self.assertTrue(lend(torch.ones(1), fail, None).wait(PATIENCE))
        self.assertIn("the device is lost", logs.output[0])
        device = jax.devices("cpu")[0]
        with (
            mock.patch.object(torch.cuda, "current_device", return_value=device.local_hardware_id),
            self.assertNoLogs("jtcoll"),
        ):
            self.assertTrue(lend(torch.ones(1), cuda._record_jax_event, device).wait(PATIENCE))

    def test_to_torchs_cuda_route_holds_the_array_and_restores_another_current_gpu(self):
        for current in (0, 1):
            stream, released, array = Stream(), threading.Event(), jnp.arange(4.0)

            def view(array, handle, real=dlpack.tensor_view, released=released):
                self.assertEqual(handle, Stream.cuda_stream)
                owner = real(array)
                weakref.finalize(owner.untyped_storage(), released.set)
                return owner

            with (
                mock.patch.object(dlpack, "tensor_view", view),
                mock.patch.object(torch.cuda, "is_available", return_value=True),
                mock.patch.object(torch.cuda, "current_device", return_value=current),
                mock.patch.object(torch.cuda, "current_stream", return_value=stream),
                mock.patch.object(torch.cuda, "device") as guard,
            ):
                users = [cuda.tensor_view(array, array.device)[1:]]
            self.assertEqual(guard.call_args_list, [mock.call(1)] * current)
            self.assertEqual(users[0].data_ptr(), array.unsafe_buffer_pointer() + 4)
            array.delete()
            self.assertEqual(users[0].tolist(), [1, 2, 3])
            self.check_held_until_caught_up(users, stream, released)


if __name__ == "__main__":
    absltest.main()
