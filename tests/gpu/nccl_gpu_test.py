"""NCCL behind the collectives, on one GPU and on two. Also XLA on CUDA tensors."""

import contextlib
import itertools

import torch
import torch.distributed as dist

import jtcoll
from jtcoll import testing
from jtcoll._engines import nccl
from tests.conformance import cases, reference
from tests.engines import torch_reduce_test
from tests.gpu import hardware


def to_gpu(x):
    return reference.as_integers(x).cuda().view(x.dtype)


def to_cpu(x):
    return reference.as_integers(x).cpu().view(x.dtype)


@contextlib.contextmanager
def forbidding_host_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Values:
    def setUp(self):
        super().setUp()
        self.rank, self.size = jtcoll.world().rank, jtcoll.world().size

    def inputs(self, shape, dtype=torch.float32):
        return [reference.random_tensor(shape, dtype, rank) for rank in range(self.size)]

    def assertResult(self, actual, collective, inputs, **arguments):
        expected = reference.result(collective, inputs, self.rank, **arguments)
        self.assertTrue(actual.is_cuda)
        self.assertEqual(actual.shape, expected.shape)
        same = torch.equal(reference.raw_bytes(to_cpu(actual)), reference.raw_bytes(expected))
        self.assertTrue(same, (collective, actual.dtype, arguments))

    def test_every_dtype_and_op_alone_and_fused(self):
        for collective, dtype in itertools.product(cases.COLLECTIVES, reference.DTYPES):
            inputs = self.inputs((self.size * 37,), dtype)
            choices = [cases.plain_arguments(collective, self.size)]
            if collective in cases.REDUCING:
                choices = [{"op": op} for op in reference.ops_of(dtype)]
            function, x = getattr(jtcoll, collective), to_gpu(inputs[self.rank])
            for arguments in choices:
                for actual in (function(x, **arguments), *function([x, x], **arguments)):
                    self.assertResult(actual, collective, inputs, **arguments)

    def test_layouts_differ_between_ranks_and_work_in_place(self):
        inputs = self.inputs((self.size * 6, self.size * 5))
        for collective in ("all_reduce", "all_to_all", "broadcast", "permute"):
            arguments = cases.plain_arguments(collective, self.size)
            x = inputs[self.rank].cuda()
            x = x.t().contiguous().t() if self.rank == 0 else x
            getattr(jtcoll, collective)(x, out=x, **arguments)
            self.assertResult(x, collective, inputs, **arguments)


class Nccl(Values):
    backend = "jtcoll"

    def test_message_of_several_steps(self):
        x = torch.full((nccl.STEP_BYTES // 4 + 3,), self.rank + 1.0, device="cuda")
        jtcoll.all_reduce(x, "max", out=x)
        self.assertEqual(tuple(map(float, x.aminmax())), (self.size, self.size))

    def test_follows_the_current_stream_and_never_waits_for_it(self):
        x = torch.zeros(1 << 20, device="cuda")

        def fill_and_reduce(value):
            x.fill_(value)
            return [jtcoll.all_reduce(x), jtcoll.all_reduce(x, "max"), jtcoll.all_gather(x)]

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            fill_and_reduce(1)  # Connects, and loads the kernels, both of which do wait.
            stream.synchronize()
            with forbidding_host_syncs():
                torch.cuda._sleep(2_000_000_000)
                results = fill_and_reduce(3)
            self.assertFalse(stream.query(), "The host waited for the GPU.")
            found = [each.unique().tolist() for each in results]
        self.assertEqual(found, [[3 * self.size], [3], [3]])

    def test_closing_lets_a_queued_call_finish(self):
        group, x = jtcoll.world().split(0), torch.ones(4, device="cuda")
        jtcoll.all_reduce(x, out=x, group=group)
        torch.cuda._sleep(200_000_000)
        jtcoll.all_reduce(x, out=x, group=group)
        group.close()
        self.assertEqual(x.tolist(), [self.size**2] * 4)

    def test_abort_refuses_later_calls(self):
        group, x = jtcoll.world().split(0), torch.ones(4, device="cuda")
        self.assertEqual(jtcoll.all_reduce(x, group=group).tolist(), [self.size] * 4)
        jtcoll.barrier()
        group.abort()
        with self.assertRaisesRegex(jtcoll.JtcollError, "aborted"):
            jtcoll.all_reduce(x, group=group)
        group.close()


@testing.requires_devices(1, "cuda")
class NcclOnOneGpuTest(Nccl, testing.MultiProcessTestCase):
    def test_local_reductions_give_the_native_bits(self):
        torch_reduce_test.check_against_native(self, "cuda")


@testing.requires_devices(2, "cuda")
class NcclOnTwoGpusTest(Nccl, testing.MultiProcessTestCase):
    def test_calls_on_different_streams_keep_their_order(self):
        """On one rank the first call's stream is busy, so the second could overtake it there."""
        first, second = (torch.zeros(1024, device="cuda") for _ in range(2))
        streams = torch.cuda.Stream(), torch.cuda.Stream()
        for _ in range(2):  # The first round connects, which waits.
            first.fill_(1), second.fill_(10)
            torch.cuda.synchronize()
            with torch.cuda.stream(streams[0]):
                torch.cuda._sleep(200_000_000 * self.rank)
                jtcoll.all_reduce(first, out=first)
            with torch.cuda.stream(streams[1]):
                jtcoll.all_reduce(second, out=second)
            torch.cuda.synchronize()
            self.assertEqual((first.unique().tolist(), second.unique().tolist()), ([2], [20]))

    def test_calls_are_compared_on_request(self):
        self.addCleanup(dist.set_debug_level, dist.get_debug_level())
        group = jtcoll.world().split(0)
        self.addCleanup(group.close)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        x = torch.ones(4 + self.rank, device="cuda")
        with self.assertRaisesRegex(jtcoll.MismatchError, r"(?s)\[4\].*\[5\]"):
            jtcoll.all_reduce(x, out=x, group=group)
        self.assertEqual(x.unique().tolist(), [1])


@hardware.needs_gpu()
class NcclOnOneSharedGpuTest(testing.MultiProcessTestCase):
    world_size = 2

    def test_is_refused(self):
        with self.assertRaisesRegex(jtcoll.JtcollError, "a GPU for each rank"):
            jtcoll.all_reduce(torch.ones(1, device="cuda:0"))


@testing.requires_devices(1, "cuda")
class XlaOnOneGpuTest(Values, testing.MultiProcessTestCase):
    backend = "xla"


@testing.requires_devices(2, "cuda")
class XlaOnTwoGpusTest(Values, testing.MultiProcessTestCase):
    backend = "xla"


if __name__ == "__main__":
    testing.main()
