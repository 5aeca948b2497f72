"""Reductions for GPUs give the native engine's bits. Here they run on the CPU."""

import itertools
import warnings

import torch
from absl.testing import absltest

from jtcoll._core.call import Op
from jtcoll._core.native import cpu
from jtcoll._engines import nccl, torch_reduce
from tests.conformance import reference


def any_bits(dtype, seed):
    """Includes infinities, NaN, subnormal numbers and both zeros."""
    if dtype is torch.bool:
        return reference.random_tensor((4096,), dtype, seed)
    x = reference.random_tensor((4096 * dtype.itemsize,), torch.uint8, seed).view(dtype)
    if dtype.is_floating_point:
        x[:4] = torch.tensor([0.0, -0.0, (-1) ** seed * 0.0, torch.inf]).to(dtype)
    return x


def check_against_native(test, device):
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
    for dtype, count in itertools.product(reference.DTYPES, (1, 2, 3, 7)):
        for name, wild in itertools.product(reference.ops_of(dtype), (False, True)):
            terms = [
                any_bits(dtype, seed) if wild else reference.random_tensor((4096,), dtype, seed)
                for seed in range(count)
            ]
            expected, actual = torch.empty_like(terms[0]), torch.empty_like(terms[0], device=device)
            cpu.reduce(expected, terms, Op[name.upper()])
            torch_reduce.reduce(actual, [term.to(device) for term in terms], Op[name.upper()])
            expected, actual = torch_reduce.as_real(expected), torch_reduce.as_real(actual.cpu())
            same = reference.as_integers(actual) == reference.as_integers(expected)
            if expected.is_floating_point():
                same |= actual.float().isnan() & expected.float().isnan()
            test.assertTrue(same.all(), (dtype, name, count, actual[~same], expected[~same]))


class TorchReduceTest(absltest.TestCase):
    def test_gives_the_native_bits(self):
        check_against_native(self, "cpu")

    def test_reduce_bytes_takes_only_buffers_that_fit(self):
        like, first = torch.empty(0, dtype=torch.int16), bytearray(b"\xff\0\2\0")
        cpu.reduce_bytes(first, [first, bytearray(b"\1\0\3\0")], like, Op.SUM)
        self.assertEqual(first, b"\0\1\5\0")
        for out, terms in ((first, []), (first, [first[:2]]), (first[:3], [first[:3]])):
            with self.assertRaisesRegex(ValueError, "buffers of one size"):
                cpu.reduce_bytes(out, terms, like, Op.SUM)
        self.assertRaises(BufferError, cpu.reduce_bytes, bytes(4), [first], like, Op.SUM)

    def test_nccl_reduces_only_where_it_keeps_the_meaning(self):
        def taken(dtype, size, hosts):
            ops = reference.ops_of(dtype)
            ask = nccl.own_reduction
            return [op for op in ops if ask(dtype, Op[op.upper()], size, hosts, exact=True)]

        self.assertEqual(taken(torch.float32, 2, 1), ["sum", "mean", "prod"])
        self.assertEqual(taken(torch.float32, 8, 1), [])
        self.assertEqual(taken(torch.float32, 8, 2), ["sum", "mean", "prod"])
        self.assertEqual(taken(torch.bfloat16, 2, 1), ["sum", "prod"])
        self.assertEqual(taken(torch.bfloat16, 8, 2), [])
        self.assertEqual(taken(torch.int32, 8, 1), ["sum", "prod", "min", "max"])
        self.assertEqual(taken(torch.complex64, 2, 1), ["sum", "mean"])
        for dtype in (torch.int16, torch.uint32, torch.float8_e5m2):
            self.assertEqual(taken(dtype, 2, 1), [])


if __name__ == "__main__":
    absltest.main()
