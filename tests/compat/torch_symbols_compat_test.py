"""libtorch's C++ functions are there, and give the answers that Python does."""

import mmap
import resource
from unittest import mock

import torch
import torch.distributed as dist
from absl.testing import absltest, parameterized
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch
from torch.utils.flop_counter import FlopCounterMode

import jtcoll
from jtcoll._compat import torch_symbols
from jtcoll._core.native import cpu


class TorchSymbolsTest(parameterized.TestCase):
    def test_are_found(self):
        self.assertIsNotNone(
            torch_symbols.find(), "A symbol or the tensor's layout has changed: small calls slow."
        )

    @parameterized.named_parameters(("symbols", True), ("python", False))
    def test_either_route_reads_and_marks_tensors(self, use_symbols):
        self.addCleanup(cpu.use_symbols, torch_symbols.find())
        cpu.use_symbols(torch_symbols.find() if use_symbols else None)
        group = jtcoll.Group.from_store(dist.HashStore(), 0, 1)

        def shortcut(x, out=None):
            return cpu.try_all_reduce(group, x, out, "sum", True)

        x, out = torch.arange(12.0).view(3, 4)[1:, ::2], torch.zeros(2, 2)
        version = out._version
        self.assertEqual(shortcut(x, out).tolist(), [[4, 6], [8, 10]])
        self.assertEqual(out._version, version + 1)
        with torch.inference_mode():
            inferred = torch.zeros(2, 2)
        self.assertTrue(torch.equal(shortcut(x, inferred), x))

        imaginary = torch.tensor([1j])
        for unusual in (
            imaginary.conj(),
            imaginary.conj().imag,
            torch.ones(1, requires_grad=True),
            torch.ones(1).to_sparse(),
            torch.ones(1, dtype=torch.uint8).view(torch.uint4),
            torch.ones(1, dtype=torch.int8).view(torch.int7),
            torch.ones(1, device="meta"),
        ):
            self.assertIsNone(shortcut(unusual))
        seen = []
        torch.vmap(lambda row: seen.append(shortcut(row)) or row)(x)
        # Another thread that leaves a mode clears the flag.
        with (
            FlopCounterMode(display=False),
            mock.patch.object(_python_dispatch, "_is_in_torch_dispatch_mode", False),
        ):
            seen.append(shortcut(x))
        self.assertEqual(seen, [None] * 2)
        if hasattr(torch.jit, "trace"):
            torch.jit.trace(lambda x: seen.append(shortcut(x)) or x + 1, x, check_trace=False)
            self.assertEqual(seen, [None] * 3)

    @parameterized.named_parameters(("symbols", True), ("python", False))
    def test_either_route_makes_ordinary_results_and_frees_them(self, use_symbols):
        self.addCleanup(cpu.use_symbols, torch_symbols.find())
        cpu.use_symbols(torch_symbols.find() if use_symbols else None)
        group = jtcoll.Group.from_store(dist.HashStore(), 0, 1)
        for x in (torch.tensor(True), torch.ones(2, 3).bfloat16(), torch.arange(1 << 22)):
            y = cpu.try_broadcast(group, x, None, 0)
            torch.testing.assert_close(y, x, check_stride=True)
            self.assertTrue(y.untyped_storage().resizable())
            storage = StorageWeakRef(y.untyped_storage())
            del y
            self.assertTrue(storage.expired())
        with torch.inference_mode():
            self.assertTrue(cpu.try_broadcast(group, torch.ones(1), None, 0).is_inference())

    def test_a_call_in_place_on_one_rank_touches_no_data(self):
        group = jtcoll.Group.from_store(dist.HashStore(), 0, 1)
        memory = mmap.mmap(-1, 1 << 24, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        x = torch.frombuffer(memory, dtype=torch.float32)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        jtcoll.all_reduce(x, out=x, group=group)
        self.assertLess(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before, 1024)

    def test_a_list_that_changes_during_a_call_is_taken_as_it_was(self):
        group = jtcoll.Group.from_store(dist.HashStore(), 0, 1)
        x, out = list(torch.ones(3, 1 << 18)), list(torch.zeros(3, 1 << 18))
        last = out[-1]

        class Clearing(torch.overrides.TorchFunctionMode):  # C++ asks large tensors for their size.
            def __torch_function__(self, function, types, args=(), kwargs=None):
                out.clear()
                return function(*args, **kwargs or {})

        with Clearing():
            jtcoll.all_reduce(x, out=out, group=group)
        self.assertEqual((out, last.unique().tolist()), ([], [1]))


if __name__ == "__main__":
    absltest.main()
