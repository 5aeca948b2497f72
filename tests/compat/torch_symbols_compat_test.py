"""libtorch's C++ functions are there, and give the answers that Python does."""

import torch
import torch.distributed as dist
from absl.testing import absltest, parameterized

import jtcoll
from jtcoll._compat import torch_symbols
from jtcoll._native import cpu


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
            return cpu.try_all_reduce(group, x, out, "sum")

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
            torch.ones(1, device="meta"),
        ):
            self.assertIsNone(shortcut(unusual))
        seen = []
        torch.vmap(lambda row: seen.append(shortcut(row)) or row)(x)
        torch.jit.trace(lambda x: seen.append(shortcut(x)) or x + 1, x, check_trace=False)
        self.assertEqual(seen, [None, None])


if __name__ == "__main__":
    absltest.main()
