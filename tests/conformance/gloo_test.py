"""The conformance suite on gloo, and on the NCCL engine with gloo standing in for NCCL."""

import functools
import itertools
from unittest import mock

import jax
import torch
from absl.testing import absltest

import jtcoll
from jtcoll import testing
from jtcoll._control.channel import Channel
from jtcoll._engines import c10d, gloo_link, nccl, registry
from jtcoll._engines.stream import Stream
from jtcoll._engines.torch_wire import TorchWire
from tests.conformance import reference, suite
from tests.faults.jobs import Job, raised_by
from tests.hosts.host_case import HostsTestCase

_STEP_BYTES = 48 * 1024


class InSmallSteps(suite.Conformance):
    backend = "gloo"
    random_cases = 15
    boundary_bytes = (_STEP_BYTES // 4, _STEP_BYTES // 3, _STEP_BYTES)
    group = None

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.enterClassContext(mock.patch.object(c10d, "STEP_BYTES", _STEP_BYTES))
        cls.group = jtcoll.world().split(0)
        cls.addClassCleanup(cls.group.close)


class OneRankTest(InSmallSteps, testing.MultiProcessTestCase):
    world_size = 1


class TwoRanksTest(InSmallSteps, testing.MultiProcessTestCase):
    world_size = 2


class ThreeRanksTest(InSmallSteps, testing.MultiProcessTestCase):
    world_size = 3


class FourRanksTest(InSmallSteps, testing.MultiProcessTestCase):
    world_size = 4


class AgreementAcrossHostsTest(suite.Agreement, HostsTestCase):
    backend = "gloo"
    places = (0, 1, 0)


def nccl_engine_on_gloo(backend, channel, messages, device, *, debug=False):
    stand_in = gloo_link.connect_backend(channel)
    with mock.patch.object(torch.distributed, "get_debug_level") as level:
        # One rank's asking turns the checks on for all.
        level.return_value = torch.distributed.DebugLevel(2 if debug and channel.rank == 0 else 0)
        return nccl.StreamOrderedEngine(channel, messages, stand_in, device)


class NcclCodeOnGloo:
    """This checks the engine's own logic. It is no evidence about NCCL, CUDA or streams."""

    backend = "gloo"
    debug_mode = False

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        create = functools.partial(nccl_engine_on_gloo, debug=cls.debug_mode)
        for patch in (
            mock.patch.object(registry, "create_engine", create),
            mock.patch.multiple(nccl, STEP_BYTES=_STEP_BYTES, ALONE_FROM_BYTES=_STEP_BYTES // 4),
        ):
            cls.enterClassContext(patch)
        cls.group = jtcoll.world().split(0)
        cls.addClassCleanup(cls.group.close)


class NcclCodeByDefault(NcclCodeOnGloo, suite.Results):
    """Without debug mode, which is how users run it, the engine does not compare calls."""

    random_cases = InSmallSteps.random_cases
    boundary_bytes = InSmallSteps.boundary_bytes

    def test_only_a_barrier_waits_for_the_other_ranks_on_the_host(self):
        with mock.patch.object(Channel, "agree", autospec=True, side_effect=Channel.agree) as agree:
            self.check("all_reduce", self.inputs((3,)))
            agree.assert_not_called()
            jtcoll.barrier(group=self.group)
            agree.assert_called_once()


class NcclCodeOnTwoRanksTest(NcclCodeByDefault, testing.MultiProcessTestCase):
    world_size = 2

    def test_contiguous_tensors_reach_the_backend_uncopied(self):
        x, out = torch.ones(8), torch.empty(16)
        for name, result in (("all_reduce", x), ("all_gather", out), ("reduce_scatter", out[:4])):
            real = getattr(TorchWire, name)
            with mock.patch.object(TorchWire, name, autospec=True, side_effect=real) as spy:
                self.call(name, x, out=result)
            given = [each for each in spy.call_args.args if isinstance(each, torch.Tensor)]
            self.assertEqual({each.data_ptr() for each in given}, {x.data_ptr(), result.data_ptr()})


class NcclCodeOnThreeRanksTest(NcclCodeByDefault, testing.MultiProcessTestCase):
    world_size = 3

    def spy(self, name):
        real = getattr(TorchWire, name)
        return mock.patch.object(TorchWire, name, autospec=True, side_effect=real)

    def test_inexact_reductions_are_the_backends_own(self):
        """The values are small integers, so that every order gives the same result."""
        base = torch.arange(18).view(3, 6) % 4
        for name, op, dtype in itertools.product(
            ("all_reduce", "reduce_scatter"),
            ("sum", "mean", "prod"),
            (torch.float32, torch.bfloat16, torch.float64),
        ):
            x = (3 * base if op == "mean" else base + self.rank).to(dtype)
            big = x.repeat(1, _STEP_BYTES // 64)
            for tree, calls in ((x, 1), ({"a": x, "b": x.T, "c": x.half(), "d": big}, 3)):
                if name == "reduce_scatter" and op == "mean" and calls > 1:
                    tree, calls = {**tree, "c": x}, 2  # gloo cannot scatter a mean.
                with self.spy(name) as own:
                    expected = getattr(jtcoll, name)(tree, op, group=self.group)
                    own.assert_not_called()
                    actual = getattr(jtcoll, name)(tree, op, group=self.group, exact=False)
                self.assertEqual(own.call_count, calls, (name, op, dtype))
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def test_exact_reduction_needs_no_packing_and_pairs_with_ranks_that_pack(self):
        for name, op, dtype, nbytes in itertools.product(
            ("all_reduce", "reduce_scatter"),
            ("sum", "mean", "max"),
            (torch.float32, torch.bfloat16),
            (12, _STEP_BYTES // 12 * 12),  # One shot, and two.
        ):
            own = reference.random_tensor((nbytes // dtype.itemsize,), dtype, self.rank)
            expected = getattr(jtcoll, name)(own, op)
            for _ in range(2):
                x = torch.stack([own, own], 1)[:, 0] if self.rank == 1 else own.clone()
                out = x if name == "all_reduce" else None
                with mock.patch.object(
                    Stream, "pack", autospec=True, side_effect=Stream.pack
                ) as pack:
                    actual = getattr(jtcoll, name)(x, op, group=self.group, out=out)
                self.assertSameBits(actual, expected)
                self.assertEqual(pack.called, self.rank == 1)

    def test_inexact_max_keeps_nan(self):
        x = torch.tensor([torch.nan if self.rank == 1 else 1.0])
        self.assertTrue(jtcoll.all_reduce(x, "max", group=self.group, exact=False).isnan())

    def test_gradients_and_compiled_functions_stay_inexact(self):
        def total(x):
            return jtcoll.all_reduce(x, group=self.group, exact=False).sum()

        x = torch.ones(2, requires_grad=True)
        with self.spy("all_reduce") as own:
            for function in (total, torch.compile(total, backend="aot_eager", fullgraph=True)):
                self.assertEqual(torch.autograd.grad(function(x), x)[0].tolist(), [3, 3])
            self.assertEqual(jax.jit(jax.grad(total))(jax.numpy.ones(2)).tolist(), [3, 3])
        self.assertEqual(own.call_count, 6)

    def test_ranks_must_agree_on_exact(self):
        with self.assertRaisesRegex(jtcoll.MismatchError, "exact=False"):
            jtcoll.all_reduce(torch.ones(1), exact=self.rank == 0)
        op = "sum" if self.rank else torch.distributed.ReduceOp.SUM  # C++ reads only the first.
        self.assertEqual(jtcoll.all_reduce(torch.ones(1), op, exact=False).item(), self.world_size)
        with self.assertRaisesRegex(TypeError, "exact must be True or False"):
            jtcoll.all_reduce(torch.ones(1), exact="no")


class NcclCodeInDebugModeTest(NcclCodeOnGloo, suite.Agreement, testing.MultiProcessTestCase):
    world_size = 2
    debug_mode = True


class NcclCodeInDebugModeAcrossHostsTest(NcclCodeOnGloo, suite.Agreement, HostsTestCase):
    places = (0, 1, 0)
    debug_mode = True


def _calls_nccl_code_when_told(group, parent):
    with mock.patch.object(registry, "create_engine", nccl_engine_on_gloo):
        group = group.split(0)
    parent.send(jtcoll.all_reduce(torch.ones(1), group=group).item())
    parent.recv()
    return raised_by(jtcoll.all_reduce, torch.ones(1), group=group)


class NcclCodeAfterADeathTest(absltest.TestCase):
    def test_the_next_call_names_the_dead_rank(self):
        job = Job(self, _calls_nccl_code_when_told, 2)
        self.assertEqual(job.results(), [2, 2])
        job.processes[1].kill()
        job.processes[1].join()
        job.send(0)
        error = job.receive(0)
        self.assertIsInstance(error, jtcoll.PeerLostError)
        self.assertEqual(error.rank, 1)


if __name__ == "__main__":
    testing.main()
