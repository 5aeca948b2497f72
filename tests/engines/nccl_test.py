"""The NCCL engine's start and end, with mocks for Torch's CUDA parts. Nothing runs on a GPU."""

import os
import threading
from unittest import mock

import torch
import torch.distributed as dist
from absl.testing import absltest

import jtcoll
from jtcoll._compat import cuda_graphs, process_groups
from jtcoll._control import cuda_memory
from jtcoll._control.topology import Topology
from jtcoll._core.call import Call, Collective
from jtcoll._engines import nccl


class NcclTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.group = jtcoll.Group.from_store(dist.HashStore(), 0, 1)
        self.addCleanup(self.group.close)
        self.backend = mock.Mock()
        self.synchronize = self.enter_context(mock.patch.object(torch.cuda, "synchronize"))

    def engine_after_a_call(self, *, captured):
        engine = nccl.StreamOrderedEngine(
            self.group._channel, self.group._executor.messages, self.backend, torch.device("cpu")
        )
        with mock.patch.object(cuda_graphs, "is_capturing", return_value=captured):
            engine.run(Call(Collective.ALL_REDUCE), [torch.ones(1)], [torch.ones(1)], None)
        return engine

    def test_every_call_is_a_blocking_one_which_runs_on_the_current_stream(self):
        engine, x = self.engine_after_a_call(captured=False), torch.ones(1)
        methods = (
            "allreduce",
            "_reduce_scatter_base",
            "_allgather_base",
            "alltoall_base",
            "broadcast",
        )
        for name in methods:
            getattr(self.backend, name).return_value = None  # As NCCL's then do.
        for collective in set(Collective) - {Collective.BARRIER}:
            engine.run(Call(collective, sources=(0,)), [x], [x.clone()], None)
        engine.exchange([[x]], [[x.clone()]])
        asked = {(name, args[-1].asyncOp) for name, args, _ in self.backend.method_calls}
        self.assertEqual(asked, {(name, False) for name in methods})

    def test_closing_destroys_the_communicator(self):
        self.engine_after_a_call(captured=False).close()
        self.backend.shutdown.assert_called_once()

    def test_closing_only_waits_for_the_gpu_if_a_graph_may_hold_the_communicator(self):
        self.engine_after_a_call(captured=True).close()
        self.backend.shutdown.assert_not_called()
        self.synchronize.assert_called_once()

    def test_an_abort_does_not_wait_for_graphs_to_die(self):
        begun, graphs_dead = threading.Event(), threading.Event()
        self.addCleanup(graphs_dead.set)
        self.backend.abort = lambda: (begun.set(), graphs_dead.wait())
        engine = self.engine_after_a_call(captured=True)
        self.group.abort()
        engine.abort()
        self.assertTrue(begun.wait(60))

    def test_every_live_graph_is_reset(self):
        class Graph:
            reset = mock.Mock()

        graphs = [Graph(), Graph()]
        with mock.patch.multiple(torch.cuda, CUDAGraph=Graph, _initialized=True):
            cuda_graphs.reset_all()
        self.assertEqual(Graph.reset.call_count, len(graphs))

    def test_a_group_that_spans_hosts_refuses_an_nccl_that_started_on_loopback(self):
        process_groups.nccl_interface.cache_clear()
        self.addCleanup(process_groups.nccl_interface.cache_clear)
        with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo"):
            process_groups.nccl_interface()
        with (
            mock.patch.object(dist, "is_nccl_available", return_value=True),
            mock.patch.object(cuda_memory, "gpu_name", return_value="GPU-0"),
            mock.patch.object(Topology, "on_loopback", False),
            self.assertRaisesRegex(jtcoll.JtcollError, r"ranks \[0\].*NCCL_SOCKET_IFNAME"),
        ):
            self.group._executor._engine(torch.device("cuda", 0))

    def test_cuda_graphs_leave_out_the_calls_that_go_through_the_host(self):
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx

        from jtcoll._ops import targets, torch_operator

        def is_left_out(backend):
            with FakeTensorMode():
                x = torch.empty(2, device="cuda")
            target, call = targets.target_of(self.group), Call(Collective.ALL_REDUCE)
            trace = make_fx(
                lambda x: torch_operator.run(target, call, None, [x]), tracing_mode="fake"
            )
            with mock.patch.object(self.group._membership, "backend", backend):
                [node] = [each for each in trace(x).graph.nodes if "jtcoll" in str(each.target)]
            return torch.Tag.cudagraph_unsafe in node.target.tags

        found = {name: is_left_out(name) for name in ("jtcoll", "mosaic", "gloo", "xla")}
        self.assertEqual(found, {"jtcoll": False, "mosaic": False, "gloo": True, "xla": True})


if __name__ == "__main__":
    absltest.main()
