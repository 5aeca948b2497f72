"""Collectives under torch.compile. `fullgraph=True` makes any graph break an error."""

import functools

import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jtcoll
from jtcoll import testing
from tests.torch_ops import oracle

# All of torch.compile but Inductor, whose C++ compiler takes seconds for each graph.
compile_quickly = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


class CompileTest(testing.MultiProcessTestCase):
    world_size = oracle.SIZE

    def setUp(self):
        self.rank = jtcoll.world().rank
        self.stack = oracle.inputs()
        self.x = self.stack[self.rank].clone()

    def test_gradients(self):
        compile_quickly(oracle.loss)(self.x.requires_grad_()).backward()
        assert_close(self.x.grad, oracle.gradient(self.stack, self.rank))

    def test_inductor_drops_merges_and_reorders_nothing(self):
        def program(x, y):
            jtcoll.all_gather(y)
            first = jtcoll.all_reduce(x)
            jtcoll.barrier()
            second = jtcoll.all_reduce(y)
            jtcoll.all_reduce(y)
            return second, jtcoll.all_to_all(first.T)

        # One rank runs it eagerly, so any difference in the calls is a MismatchError.
        run = torch.compile(program, fullgraph=True) if self.rank == 0 else program
        for _ in range(2):
            second, first = run(self.x, -self.x)
            assert_close(second, -self.stack.sum(0))
            assert_close(first, self.stack.sum(0).T.chunk(3)[self.rank].repeat(3, 1))

    def test_backward_pairs_with_eager_ranks(self):
        def program(x):
            jtcoll.barrier()
            return (jtcoll.all_reduce(x) * jtcoll.all_reduce(2 * x)).sum()

        (compile_quickly(program) if self.rank else program)(self.x.requires_grad_()).backward()
        assert_close(self.x.grad, 12 * self.stack.sum(0))

    def test_checkpoint(self):
        def block(x):
            return jtcoll.all_reduce(x).square()

        program = compile_quickly(lambda x: checkpoint(block, x, use_reentrant=False).sum())
        program(self.x.requires_grad_()).backward()
        assert_close(self.x.grad, 6 * self.stack.sum(0))

    def test_pytrees_in_place(self):
        @compile_quickly
        def program(tree):
            jtcoll.all_reduce(tree, dist.ReduceOp.MAX, out=tree)

        tree = {"b": [self.x, None], "a": torch.tensor(self.rank)}
        program(tree) if self.rank else jtcoll.all_reduce(tree, "max", out=tree)
        assert_close(tree, {"b": [self.stack.amax(0), None], "a": torch.tensor(2)})

    def test_follows_its_arguments(self):
        @compile_quickly
        def program(x, root, group):
            return jtcoll.broadcast(x, root, group=group)

        forwards, backwards = (jtcoll.world().split(0, sign * self.rank) for sign in (1, -1))
        for root, group, source in ((0, forwards, 0), (0, backwards, 2), (2, backwards, 0)):
            assert_close(program(self.x, root, group), self.stack[source])
        backwards.close()
        with self.assertRaisesRegex(jtcoll.JtcollError, "closed"):
            program(self.x, 2, backwards)

    def test_follows_its_op(self):
        program = compile_quickly(lambda x, op: jtcoll.all_reduce(x, op))
        assert_close(program(self.x, dist.ReduceOp.MAX), self.stack.amax(0))
        assert_close(program(self.x, dist.ReduceOp.MIN), self.stack.amin(0))

    def test_dynamic_shapes_compile_once(self):
        program = compile_quickly(lambda x: jtcoll.all_gather(x) + 1, dynamic=True)
        program(torch.zeros(2))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(program(torch.zeros(5)), torch.ones(15))

    def test_transforms_inside(self):
        def square(x):
            return jtcoll.all_reduce(x).square()

        @compile_quickly
        def program(x):
            gradients = torch.func.vmap(torch.func.grad(lambda row: square(row).sum()))(x)
            return gradients, torch.func.jvp(square, (x,), (torch.ones_like(x),))[1]

        assert_close(program(self.x), (6 * self.stack.sum(0),) * 2)

    def test_errors_keep_their_text(self):
        program = compile_quickly(lambda x: jtcoll.reduce_scatter(x))
        with self.assertRaisesRegex(jtcoll.MismatchError, r"float32\[6\]"):
            program(torch.ones(3 if self.rank else 6))
        with self.assertRaisesRegex(RuntimeError, "Pad it to a multiple of 3"):
            compile_quickly(lambda x: jtcoll.reduce_scatter(x, axis=1))(torch.ones(3, 4))


if __name__ == "__main__":
    testing.main()
