"""Collectives under autograd, torch.func and the profiler."""

import gc
import subprocess
import sys

import torch
from absl.testing import absltest, parameterized
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jtcoll
from jtcoll import testing
from tests.torch_ops import oracle


class AutogradTest(testing.MultiProcessTestCase):
    world_size = oracle.SIZE

    def setUp(self):
        self.rank = jtcoll.world().rank
        self.stack, self.directions = oracle.inputs(0), oracle.inputs(1)
        self.x = self.stack[self.rank].clone().requires_grad_()

    def test_results_and_gradients(self):
        assert_close(oracle.every_collective(self.x), oracle.results(self.stack, self.rank))
        oracle.loss(self.x).backward()
        assert_close(self.x.grad, oracle.gradient(self.stack, self.rank))

    def test_second_derivatives(self):
        stack, directions = self.stack.double(), self.directions.double()
        _, product = torch.autograd.functional.vhp(
            oracle.loss, stack[self.rank], directions[self.rank]
        )
        assert_close(product, oracle.hessian_product(stack, directions, self.rank))

    def test_forward_mode(self):
        expected = oracle.tangents(self.stack, self.directions, self.rank)
        x, direction = self.x.detach(), self.directions[self.rank]
        assert_close(torch.func.jvp(oracle.every_collective, (x,), (direction,))[1], expected)
        with forward_ad.dual_level():
            results = oracle.every_collective(forward_ad.make_dual(x, direction))
            tangents = {case: forward_ad.unpack_dual(y).tangent for case, y in results.items()}
        assert_close(tangents, expected)

    def test_vmap_of_grad(self):
        batch = torch.stack([self.stack, self.directions])
        gradients = torch.func.vmap(torch.func.grad(oracle.loss))(batch[:, self.rank])
        assert_close(gradients, torch.stack([oracle.gradient(each, self.rank) for each in batch]))

    def test_nested_transforms_keep_their_own_derivatives(self):
        def inner(x):
            return torch.func.grad(lambda scale: (scale * jtcoll.all_reduce(x)).sum())(x[0, 0])

        assert_close(torch.func.grad(inner)(self.x), torch.full(oracle.SHAPE, 3.0))

    def test_vmap_is_one_exchange_wherever_the_batch_lies(self):
        batch = self.stack[self.rank] if self.rank else self.stack[0].T
        with torch.profiler.profile() as profile:
            gathered, constant = torch.func.vmap(
                lambda row: jtcoll.all_gather([row[0], torch.ones(1)]), 0 if self.rank else 1
            )(batch)
        self.assertEqual([event.name for event in profile.events()].count("jtcoll::all_gather"), 1)
        assert_close((gathered, constant), (self.stack[:, :, 0].T, torch.ones(3, 3)))

    @parameterized.parameters(False, True)
    def test_checkpoint(self, reentrant):
        checkpoint(oracle.loss, self.x, use_reentrant=reentrant).backward()
        assert_close(self.x.grad, oracle.gradient(self.stack, self.rank))

    def test_complex_product(self):
        stack = torch.complex(self.stack, self.directions).requires_grad_()
        (3 * stack.prod(0).imag.sum()).backward()
        x = stack.detach()[self.rank].requires_grad_()
        jtcoll.all_reduce(x, "prod").imag.sum().backward()
        assert_close(x.grad, stack.grad[self.rank])

    def test_pytree_differentiates_only_what_requires_grad(self):
        scalar = torch.tensor(1.0, requires_grad=True)
        tree = {"n": torch.tensor([1]), "fixed": torch.ones(1), "scalar": scalar, "unused": self.x}
        result = jtcoll.all_gather(tree)
        self.assertEqual([y.requires_grad for y in result.values()], [False, False, True, True])
        (result["scalar"] * torch.arange(3)).sum().backward()
        assert_close(scalar.grad, torch.tensor(3.0 * self.rank))
        assert_close(self.x.grad, torch.zeros(oracle.SHAPE))

    def test_ranks_that_differentiate_different_leaves_are_told(self):
        tree = [torch.ones(2, requires_grad=(i == 0) == (self.rank == 0)) for i in range(2)]
        with self.assertRaisesRegex(jtcoll.MismatchError, r"derivatives of leaves \[1\]"):
            sum(jtcoll.all_reduce(tree)).sum().backward()

    def test_backward_never_pairs_with_a_forward_call(self):
        total = jtcoll.all_reduce(self.x).sum()
        with self.assertRaisesRegex(jtcoll.MismatchError, "with derivatives"):
            total.backward() if self.rank else jtcoll.all_reduce(self.x)

    @parameterized.parameters("sum", "max")
    def test_in_place(self, op):
        y = self.x * 2
        self.assertIs(jtcoll.all_reduce(y, op, out=y), y)
        expected = jtcoll.all_reduce(self.x * 2, op)
        assert_close(y, expected)
        assert_close(*(torch.autograd.grad(z.square().sum(), self.x) for z in (y, expected)))

    def test_overwriting_out_cuts_its_history(self):
        y = self.x * 2
        jtcoll.all_reduce(torch.ones(oracle.SHAPE), out=y).sum().backward()
        assert_close(self.x.grad, torch.zeros(oracle.SHAPE))

    def test_writing_to_a_leaf_is_refused_before_any_exchange(self):
        for out in (self.x, self.x[:]) if self.rank == 0 else ():
            with self.assertRaisesRegex(ValueError, "leaf that requires grad"):
                jtcoll.all_reduce(self.x, out=out)
        jtcoll.barrier()

    def test_an_out_that_repeats_addresses_is_refused_before_any_exchange(self):
        def folded(dtype):
            return torch.ones(8, dtype=dtype).as_strided(oracle.SHAPE, (1, 1))

        rows = torch.ones(4, 6)
        refused = [
            (self.x, folded(torch.float32)),
            ([self.x, self.x * 2], [rows[:3], rows[1:]]),
            (self.x.detach() * 1j, folded(torch.complex64).conj()),
        ]
        for x, out in refused if self.rank == 0 else ():
            with self.assertRaisesRegex(ValueError, "share|overlap"):
                jtcoll.all_reduce(x, out=out)
        jtcoll.barrier()

    def test_the_graph_keeps_its_group(self):
        y = jtcoll.all_reduce(self.x, group=jtcoll.world().split(self.rank // 2))
        gc.collect()
        y.sum().backward()
        assert_close(self.x.grad, torch.full(oracle.SHAPE, 2.0 if self.rank < 2 else 1.0))

    def test_make_fx_records_the_call(self):
        graph = make_fx(lambda x: jtcoll.all_reduce(x))(torch.zeros(oracle.SHAPE))
        assert_close(graph(self.stack[self.rank]), self.stack.sum(0))

    @absltest.skipUnless(hasattr(torch.jit, "trace"), "This Torch has no torch.jit.trace.")
    def test_jit_trace_is_refused(self):
        for function in (
            jtcoll.all_reduce,
            lambda x: jtcoll.all_gather({"x": x})["x"],
            lambda x: jtcoll.barrier() or x,
        ):
            with self.assertRaisesRegex(jtcoll.JtcollError, "Use torch.compile"):
                torch.jit.trace(lambda x, function=function: function(x), torch.ones(2))

    def test_profiler_names_each_collective(self):
        with torch.profiler.profile() as profile:
            oracle.every_collective(self.stack[self.rank])
            jtcoll.barrier()
        names = [event.name for event in profile.events() if event.name.startswith("jtcoll::")]
        expected = [*(name for name, _ in oracle.CASES.values()), "barrier"]
        self.assertEqual(names, [f"jtcoll::{name}" for name in expected])


class ImportTest(absltest.TestCase):
    def test_autograd_loads_neither_jax_nor_the_compiler(self):
        program = (
            "import sys, torch, jtcoll\n"
            "group = jtcoll.Group.from_store(torch.distributed.HashStore(), 0, 1)\n"
            "jtcoll.all_reduce(torch.ones(1, requires_grad=True), group=group).backward()\n"
            "jtcoll.barrier(group=group)\n"
            "print([name for name in ('jax', 'torch._dynamo') if name in sys.modules])"
        )
        output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
        self.assertEqual(output.strip(), "[]")


if __name__ == "__main__":
    testing.main()
