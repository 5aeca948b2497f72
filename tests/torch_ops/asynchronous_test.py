"""Collectives with async_op=True."""

import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from absl.testing import parameterized
from torch.testing import assert_close

import jtcoll
from jtcoll import testing
from jtcoll._core.progress import ProgressThread

RING = [(0, 1), (1, 0)]


def every_collective(x, **options):
    return [
        jtcoll.all_reduce(x, "max", **options),
        jtcoll.reduce_scatter(x, "mean", **options),
        jtcoll.all_gather({"x": x, "step": 3}, **options),
        jtcoll.barrier(**options),
        jtcoll.all_to_all(x, concat_axis=1, **options),
        jtcoll.broadcast(x, 1, **options),
        jtcoll.permute(x, RING, **options),
    ]


def wait_last_first(works):
    return [work.wait() for work in reversed(works)][::-1]


class Calls(metaclass=parameterized.TestGeneratorMetaclass):
    world_size = 2

    def setUp(self):
        self.rank = jtcoll.world().rank
        self.x = torch.arange(8.0).view(4, 2) * (1 - 2 * self.rank)

    @parameterized.parameters("torch", "jax", "inference")
    def test_results_are_those_of_blocking_calls(self, kind):
        x = jtcoll.to_jax(self.x) if kind == "jax" else self.x
        with torch.inference_mode(kind == "inference"):
            actual = wait_last_first(every_collective(x, async_op=True))
        expected = every_collective(x)
        self.assertEqual(jax.tree.map(type, actual), jax.tree.map(type, expected))
        jax.tree.map(np.testing.assert_array_equal, actual, expected)

    def test_ends_while_nothing_waits(self):
        arrived = jtcoll.Semaphore()
        if self.rank == 0:
            work = jtcoll.all_reduce(torch.ones(1 << 20), async_op=True)
            self.assertFalse(work.done())
            arrived.signal(1)
            arrived.wait()  # The peer has its result, so this rank's data has moved.
            self.assertEqual(work.wait().sum(), 2 << 20)
            self.assertTrue(work.done())
        else:
            arrived.wait()
            self.assertEqual(jtcoll.all_reduce(torch.ones(1 << 20)).sum(), 2 << 20)
            arrived.signal(0)

    @parameterized.parameters("torch", "jit", "split")
    def test_later_calls_do_not_overtake(self, later):
        jitted = jax.jit(jtcoll.all_reduce)
        jitted(jnp.ones(1))
        for _ in range(5):
            first = jtcoll.all_reduce(torch.ones(1), async_op=self.rank == 0)
            if later == "split":
                jtcoll.world().split(0).close()
            elif later == "jit":
                self.assertEqual(jitted(jnp.full(1, 10.0)), 20)
            else:
                self.assertEqual(jtcoll.all_reduce(torch.full((1,), 10.0)), 20)
            self.assertEqual(first.wait() if self.rank == 0 else first, 2)

    def test_mismatch_is_raised_by_its_own_wait(self):
        bad = jtcoll.all_reduce(torch.ones(1 + self.rank), async_op=True)
        good = jtcoll.all_reduce(torch.ones(1), async_op=True)
        self.assertEqual(good.wait(), 2)
        for look in (bad.wait, bad.done):
            with self.assertRaises(jtcoll.MismatchError):
                look()

    @parameterized.parameters("tensor", "out", "pytree", "differentiated", "ragged")
    def test_call_keeps_the_memory_that_its_tensors_had(self, kind):
        started = jtcoll.Semaphore()
        x = torch.full((2,), self.rank + 1.0, requires_grad=kind == "differentiated")
        out = torch.zeros(4)
        written = out.detach()
        if self.rank == 1:
            started.wait()
        jtcoll.barrier(async_op=True)  # On rank 0 it holds up the next call.
        if kind == "ragged":
            work = jtcoll.ragged_all_gather(x, async_op=True)
        elif kind == "pytree":
            work = jtcoll.all_gather([x], out=[out], async_op=True)
        else:
            work = jtcoll.all_gather(x, out=out if kind == "out" else None, async_op=True)
        x.data, out.data = torch.zeros(2), torch.zeros(4)  # As Module.to() and sharding do.
        if self.rank == 0:
            started.signal(1)
        result = work.wait()[0] if kind == "ragged" else work.wait()
        self.assertEqual((written if kind in ("out", "pytree") else result).tolist(), [1, 1, 2, 2])


class NativeTest(Calls, testing.MultiProcessTestCase):
    def test_gradients_do_not_depend_on_the_order_of_waits(self):
        def gradient(results):
            loss = sum((i + 1) * y.square().sum() for i, y in enumerate(results))
            return torch.autograd.grad(loss, self.x)

        def calls(**options):
            return [jtcoll.all_reduce(self.x * i, op, **options) for i, op in enumerate(ops)]

        ops = ("sum", "sum", "max", "mean")
        self.x.requires_grad_()
        works = calls(async_op=True)
        results = wait_last_first(works) if self.rank else [work.wait() for work in works]
        assert_close(gradient(results), gradient(calls()))

    @parameterized.parameters(False, True)
    def test_in_place(self, differentiated):
        leaf = torch.ones(2, requires_grad=differentiated)
        tree = {"w": leaf * 3}
        work = jtcoll.all_reduce(tree, out=tree, async_op=True)
        self.assertIs(work.wait(), tree)
        self.assertIs(work.wait(), tree)
        self.assertEqual(tree["w"].tolist(), [6, 6])
        if differentiated:
            tree["w"].sum().backward()
            self.assertEqual(leaf.grad.tolist(), [6, 6])

    def test_wait_that_times_out_can_be_repeated(self):
        go = jtcoll.Semaphore()
        if self.rank == 1:
            go.wait()
        work = jtcoll.all_reduce(torch.ones(1), async_op=True)
        if self.rank == 0:
            with self.assertRaisesRegex(jtcoll.WaitTimeoutError, "rank 1"):
                work.wait(0.05)
            go.signal(1)
        while not work.done():
            time.sleep(0.001)
        self.assertEqual(work.wait(0.05), 2)

    def test_bad_arguments_raise_at_the_call(self):
        with self.assertRaisesRegex(ValueError, "evenly"):
            jtcoll.reduce_scatter(torch.ones(3), async_op=True)
        for transform, x in ((jax.jit, jnp.ones(())), (torch.func.grad, torch.ones(()))):
            with self.assertRaisesRegex(TypeError, "for eager calls"):
                transform(lambda x: jtcoll.all_reduce(x, async_op=True).wait())(x)

    def test_compiled_function_breaks_its_graph(self):
        # With no thread to run the call, `wait` runs it, and the compiler must keep out of that.
        self.enter_context(mock.patch.object(ProgressThread, "request"))

        @torch.compile(backend="aot_eager")
        def step(x):
            work = jtcoll.all_reduce(x + 1, async_op=True)
            return 3 * x + work.wait()

        for value in (1.0, 2.0):
            self.assertEqual(step(torch.tensor(value)), 5 * value + 2)


class GlooTest(Calls, testing.MultiProcessTestCase):
    backend = "gloo"


if __name__ == "__main__":
    testing.main()
