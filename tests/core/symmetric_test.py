"""Symmetric tensors and remote semaphores on CPU."""

import datetime
import gc
import os
import threading

import torch

import jtcoll
from jtcoll import testing


def mapped_bytes():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:jtcoll" in line]
    return sum(int(end, 16) - int(begin, 16) for begin, end in spans)


class SymmetricTest(testing.MultiProcessTestCase):
    world_size = 3

    def setUp(self):
        super().setUp()
        self.rank, self.size = jtcoll.world().rank, jtcoll.world().size
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    @testing.requires_devices(2)
    def test_remote_semaphore(self):
        semaphore = jtcoll.Semaphore()
        address, other = semaphore.tensor.data_ptr(), 1 - self.rank
        semaphore.signal(other, 1 + other)
        for _ in range(1 + self.rank):
            semaphore.wait()
        jtcoll.barrier()
        self.assertEqual(semaphore.tensor.data_ptr(), address)
        self.assertEqual(semaphore.tensor.dtype, torch.int32)
        for rank in range(2):
            self.assertEqual(jtcoll.peer_view(semaphore.tensor, rank).tolist(), [0])

    def test_writes_arrive_before_the_signal(self):
        box, semaphore = jtcoll.symmetric_empty(5000, torch.int64), jtcoll.Semaphore(2)
        full, empty = 0, 1
        for turn in range(200):
            jtcoll.peer_view(box, self.next).fill_(turn * 10 + self.rank)
            semaphore.signal(self.next, slot=full)
            semaphore.wait(slot=full)
            self.assertTrue((box == turn * 10 + self.previous).all())
            semaphore.signal(self.previous, slot=empty)
            semaphore.wait(slot=empty)

    def test_no_signal_is_lost_among_ranks_and_threads(self):
        semaphore = jtcoll.Semaphore()

        def work():
            for _ in range(300):
                for peer in range(self.size):
                    semaphore.signal(peer)
                semaphore.wait(self.size, timeout=60)

        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        jtcoll.barrier()
        self.assertEqual(semaphore.tensor.tolist(), [0])

    def test_timeout_takes_nothing_and_fails_only_that_wait(self):
        semaphore = jtcoll.Semaphore(3)
        semaphore.signal(self.rank, 2, slot=1)
        with self.assertRaisesRegex(jtcoll.WaitTimeoutError, "slot 1 to reach 3.* at 2") as raised:
            semaphore.wait(3, slot=1, timeout=datetime.timedelta(milliseconds=20))
        self.assertCountEqual(raised.exception.missing, [self.next, self.previous])
        semaphore.wait(2, slot=1, decrement=False)
        self.assertEqual(semaphore.tensor.tolist(), [0, 2, 0])
        jtcoll.barrier()

    def test_counter_refuses_to_overflow(self):
        semaphore = jtcoll.Semaphore()
        semaphore.signal(self.rank, 2**31 - 1)
        with self.assertRaisesRegex(jtcoll.JtcollError, "overflow"):
            semaphore.signal(self.rank)
        self.assertEqual(semaphore.tensor.tolist(), [2**31 - 1])

    def test_peer_view_follows_any_view(self):
        def values(rank):
            return (torch.arange(24.0) + 100 * rank).view(2, 3, 4)

        x = jtcoll.symmetric_empty((2, 3, 4), torch.float32).copy_(values(self.rank))
        jtcoll.barrier()
        views = [
            lambda t: t,
            lambda t: t[1, 1:, ::2].T,
            lambda t: t[0, 0, 3],
            lambda t: t[1, :0],
            lambda t: t.view(torch.int16)[1],
            lambda t: torch.from_dlpack(t[1]),
        ]
        for view in views:
            for peer in range(self.size):
                self.assertTrue(torch.equal(jtcoll.peer_view(view(x), peer), view(values(peer))))
        own = jtcoll.peer_view(jtcoll.peer_view(x, self.next), self.rank)
        self.assertEqual(own.data_ptr(), x.data_ptr())

    def test_empty_and_scalar_shapes(self):
        for shape in ((), (0,), (3, 0), torch.Size([2])):
            x = jtcoll.symmetric_empty(shape, torch.bfloat16)
            self.assertEqual((x.shape, x.dtype), (shape, torch.bfloat16))
            self.assertEqual(jtcoll.peer_view(x, self.next).shape, shape)

    def test_memory_goes_with_the_last_view(self):
        gc.collect()
        before, descriptors = mapped_bytes(), len(os.listdir("/proc/self/fd"))
        x = jtcoll.symmetric_empty(1 << 20, torch.uint8)
        view = jtcoll.peer_view(x[5:], self.next)
        del x
        self.assertEqual(mapped_bytes(), before + self.size * (1 << 20))
        self.assertLen(os.listdir("/proc/self/fd"), descriptors)
        del view
        self.assertEqual(mapped_bytes(), before)

    def test_views_outlive_shutdown(self):
        x = jtcoll.symmetric_empty(9000, torch.int32).fill_(self.rank)
        semaphore = jtcoll.Semaphore()
        jtcoll.barrier()
        jtcoll.shutdown()
        view = jtcoll.peer_view(x, self.next)
        del x
        gc.collect()
        self.assertTrue((view == self.next).all())
        with self.assertRaisesRegex(jtcoll.JtcollError, "closed"):
            semaphore.signal(0)

    def test_storage_cannot_be_resized_under_the_peers(self):
        with self.assertRaisesRegex(RuntimeError, "not resizable"):
            jtcoll.symmetric_empty(4, torch.float32).resize_(1 << 20)

    def test_ranks_must_ask_for_the_same_tensor(self):
        with self.assertRaisesRegex(jtcoll.MismatchError, r"rank 2: symmetric_empty\(\(2, 3\)"):
            jtcoll.symmetric_empty((2, 3) if self.rank == 2 else (3, 2), torch.float32)
        with self.assertRaisesRegex(jtcoll.MismatchError, "symmetric_empty"):
            jtcoll.barrier() if self.rank else jtcoll.Semaphore()

    def test_impossible_sizes_are_refused(self):
        for shape in ((1 << 45,), (1 << 62, 1 << 62)):
            with self.assertRaisesRegex(jtcoll.JtcollError, "are free"):
                jtcoll.symmetric_empty(shape, torch.float32)
        jtcoll.barrier()

    def test_bad_arguments(self):
        semaphore, x = jtcoll.Semaphore(2), jtcoll.symmetric_empty(2, torch.complex64)
        askew = torch.from_numpy(x.numpy().view("int8")[2:10].view("int32"))
        for error, pattern, call in (
            (ValueError, "no multiple", lambda: jtcoll.peer_view(askew, 0)),
            (ValueError, "shape", lambda: jtcoll.symmetric_empty((-1,), torch.int8)),
            (TypeError, "shape", lambda: jtcoll.symmetric_empty((1.5,), torch.int8)),
            (TypeError, "torch.dtype", lambda: jtcoll.symmetric_empty(1, "float32")),
            (ValueError, "device", lambda: jtcoll.symmetric_empty(1, torch.int8, device="tpu")),
            (ValueError, "symmetric_empty", lambda: jtcoll.peer_view(x.clone(), 0)),
            (ValueError, "conjugate", lambda: jtcoll.peer_view(x.conj(), 0)),
            (ValueError, "group of 3", lambda: jtcoll.peer_view(x, 3)),
            (TypeError, "Torch tensor", lambda: jtcoll.peer_view([1], 0)),
            (ValueError, "slots", lambda: jtcoll.Semaphore(0)),
            (ValueError, "peer", lambda: semaphore.signal(-1)),
            (ValueError, "slot", lambda: semaphore.signal(0, slot=2)),
            (ValueError, "inc", lambda: semaphore.signal(0, -1)),
            (ValueError, "value", lambda: semaphore.wait(2**31)),
            (ValueError, "timeout", lambda: semaphore.wait(timeout=float("inf"))),
        ):
            with self.assertRaisesRegex(error, pattern):
                call()

    def test_cuda_without_a_gpu_says_what_is_missing(self):
        if torch.cuda.is_available():
            self.skipTest("This machine has a GPU.")
        with self.assertRaisesRegex(jtcoll.JtcollError, "needs a CUDA GPU"):
            jtcoll.Semaphore(device="cuda")


if __name__ == "__main__":
    testing.main()
