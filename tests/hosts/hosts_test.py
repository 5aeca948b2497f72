"""What is particular to several hosts: placement, traffic, addresses and slow links."""

import contextlib
import functools
import itertools
import os
import time
from unittest import mock

import torch
from absl.testing import absltest

import jtcoll
from jtcoll import testing
from jtcoll._control import cgroups, network
from jtcoll._engines import leaders, two_level
from tests.conformance import cases, reference
from tests.faults.jobs import raised_by
from tests.hosts import cluster
from tests.hosts.host_jobs import HostJob

_MESSAGE_BYTES = 3 << 20


def _splits(group, parent):
    host = (0, 1, 0, 0, 1)[group.rank]
    own_host, across = group.split(host), group.split(group.local_rank, key=-group.rank)
    x = torch.tensor([group.rank])
    return {
        "place": (group.local_rank, group.local_size),
        "own host": jtcoll.all_gather(x, group=own_host).tolist(),
        "across": jtcoll.all_gather(x, group=across).tolist(),
        "refusal": str(raised_by(jtcoll.symmetric_empty, 4, torch.int8)),
        "symmetric": len(jtcoll.symmetric_empty(4, torch.int8, group=own_host)),
    }


def _sets_up_differently_and_then_checks(group, parent):
    error = raised_by(lambda: group.split(0) if group.rank == 1 else testing.check_collectives())
    testing.check_collectives(group.split(0), dtypes=[torch.int32], ops=["sum"])
    return error


def _counts_bytes(group, parent, calls):
    for collective, dtype, arguments in calls:
        x = torch.ones(_MESSAGE_BYTES // dtype.itemsize, dtype=dtype)
        getattr(jtcoll, collective)(x, **arguments)
        parent.send("done")
        parent.recv()


def _reduces_with_one_rank_a_host(group, parent):
    wrong = []
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex32):
        for op in reference.ops_of(dtype):
            inputs = [reference.random_tensor((40_000,), dtype, r) for r in range(group.size)]
            results = jtcoll.all_reduce(inputs[group.rank], op)
            expected = reference.reduce_in_rank_order(inputs, op)
            if not torch.equal(reference.raw_bytes(results), reference.raw_bytes(expected)):
                wrong.append((dtype, op))
    return wrong


def _sends_and_leaves(group, parent, count):
    parent.send("ready")
    parent.recv()
    for value in range(7 + group.rank, 7 + group.rank + (1 << 18) // count):
        x = jtcoll.broadcast(torch.full((count,), value))
    group.close()
    return x.unique().tolist()


def _leaves_with_its_host(group, parent, count):
    parent.send("ready")
    parent.recv()
    x = jtcoll.broadcast(torch.full((count,), group.rank), root=1)
    group.close()
    return x.unique().tolist()


def _outlasts_the_timeout(group, parent):
    mock.patch.object(two_level, "AREA_BYTES", 1 << 17).start()
    short_rounds = group.split(0)
    short_rounds._channel.timeout = 1.5
    parent.send("ready")
    parent.recv()
    x, start = torch.full((3 << 18,), group.rank), time.monotonic()
    jtcoll.broadcast(x, out=x, group=short_rounds)
    jtcoll.barrier(group=short_rounds)
    return x.unique().tolist(), time.monotonic() - start > 1.5


def _calls_in_every_guise(group, parent):
    """Each rank passes the same values in another way, so the ranks take different paths."""
    parent.send("ready")
    parent.recv()
    mock.patch.object(two_level, "AREA_BYTES", 1 << 18).start()
    group = group.split(0)
    inputs = [torch.arange(group.size * 20_001) * (1 + 2j) + r for r in range(group.size)]
    x, wrong = inputs[group.rank], []
    guises = {
        "plain": x.clone,
        "in place": x.clone,
        "strided": lambda: x.repeat_interleave(2)[::2],
        "conjugated": lambda: x.conj_physical().conj(),
        "negated": lambda: torch._neg_view(-x),
    }
    for collective, turn in itertools.product(cases.COLLECTIVES, range(len(guises))):
        call = functools.partial(getattr(jtcoll, collective), group=group)
        arguments = cases.plain_arguments(collective, group.size)
        expected = reference.result(collective, inputs, group.rank, **arguments)
        guise = list(guises)[(turn + group.rank) % len(guises)]
        given = guises[guise]()
        out = given if guise == "in place" and x.shape == expected.shape else None
        result = call(given, out=out, **arguments)
        if not (result.equal(expected) and (out is given or given.equal(x))):
            wrong.append((collective, guise))
        if call(given[:0], **arguments).numel():
            wrong.append((collective, guise, "empty"))
        for each in (given, result):
            each.untyped_storage().resize_(0)  # As FSDP does.
    return wrong


def _gathers_through_small_buffers(group, parent):
    parent.send("ready")
    parent.recv()
    with contextlib.closing(group.split(0)) as narrow:
        wrong = []
        for count in range(1, leaders.SMALL_BYTES // 4, 397):
            rows = torch.arange(narrow.size * count, dtype=torch.int32).view(narrow.size, -1)
            if not jtcoll.all_gather(rows[narrow.rank], group=narrow).equal(rows.view(-1)):
                wrong.append(count)
    return wrong


def _is_crowded(group, parent, layouts):
    found = []
    for machine, cpus, quotas in (layout[group.rank] for layout in layouts):
        with (
            mock.patch.object(os, "sched_getaffinity", return_value=cpus),
            mock.patch.object(cgroups, "cpu_quotas", return_value=quotas),
            mock.patch.object(network, "boot_id", return_value=machine),
        ):
            found.append(group.split(0)._channel.communicator.crowded)
    return found


def _regroups(group, parent):
    parent.send("ready")
    os.environ.update(parent.recv())
    if error := raised_by(group.split, 0):
        return str(error)
    return jtcoll.all_reduce(torch.ones(1), group=group.split(0)).item()


class HostsTest(absltest.TestCase):
    def test_placement_and_splitting(self):
        results = HostJob(self, _splits, (0, 1, 0, 0, 1)).results()
        found = {key: [each[key] for each in results] for key in results[0]}
        self.assertEqual(found["place"], [(0, 3), (0, 2), (1, 3), (2, 3), (1, 2)])
        self.assertEqual(found["own host"], [[0, 2, 3], [1, 4], [0, 2, 3], [0, 2, 3], [1, 4]])
        self.assertEqual(found["across"], [[1, 0], [1, 0], [4, 2], [3], [4, 2]])
        self.assertEqual(found["symmetric"], [4] * 5)
        for refusal in found["refusal"]:
            self.assertIn("needs every rank on one host", refusal)

    def test_set_up_goes_on_after_a_mismatch_and_gloo_gives_a_second_opinion(self):
        for error in HostJob(self, _sets_up_differently_and_then_checks, (0, 1, 0)).results():
            self.assertIsInstance(error, jtcoll.MismatchError)
            self.assertRegex(str(error), r"(?s)connect gloo.*rank 1: split the group")

    def test_each_byte_crosses_as_seldom_as_it_can(self):
        places = (0, 1, 0, 2, 1, 0)
        ring = cases.plain_arguments("permute", len(places))
        # What each host must send, in messages.
        least = [
            ("all_reduce", torch.float32, {}, [4 / 3] * 3),
            ("all_reduce", torch.bfloat16, {}, [2, 2, 4 / 3]),  # Partial sums travel as float32.
            ("all_reduce", torch.bfloat16, {"op": "max"}, [4 / 3] * 3),
            ("reduce_scatter", torch.float32, {}, [3 / 6, 4 / 6, 5 / 6]),
            ("all_gather", torch.float32, {}, [6, 4, 2]),
            ("all_to_all", torch.float32, {}, [3 * 3 / 6, 2 * 4 / 6, 5 / 6]),
            ("broadcast", torch.float32, {"root": 4}, [1 / 2, 1, 1 / 2]),
            ("permute", torch.float32, ring, [2, 2, 1]),
        ]
        job = HostJob(self, _counts_bytes, places, [row[:3] for row in least])
        before = [0] * 3
        for *call, messages in least:
            job.results()
            after = list(map(cluster.bytes_sent, job.cluster.pids))
            for host, expected in enumerate(messages):
                sent = (after[host] - before[host]) / _MESSAGE_BYTES
                self.assertBetween(sent, expected, 1.1 * expected + 0.1, (call, host))
            before = after
            for rank in range(len(places)):
                job.send(rank)

    def test_one_rank_a_host_keeps_rank_order(self):
        self.assertEqual(
            HostJob(self, _reduces_with_one_rank_a_host, (0, 1, 2)).results(), [[]] * 3
        )

    def test_leaving_loses_nothing_that_a_slow_link_still_holds(self):
        for backend, count in (("jtcoll", 1 << 18), ("jtcoll", 1 << 12), ("gloo", 1 << 18)):
            job = HostJob(self, _sends_and_leaves, (0, 1), count, backend=backend)
            job.results()
            job.cluster.limit_rate("20mbit")
            for rank in range(2):
                job.send(rank)
            self.assertEqual(job.results(), [[6 + (1 << 18) // count]] * 2)

    def test_closing_waits_until_the_data_has_left_the_host(self):
        for count in (1 << 12, 1 << 16):
            job = HostJob(self, _leaves_with_its_host, (0, 1), count, timeout=10)
            job.results()
            shape = "root tbf rate 4mbit burst 4kb latency 2s"
            job.cluster.shell(1, f"tc qdisc replace dev eth0 {shape}")
            for rank in range(2):
                job.send(rank)
            job.receive(1)
            job.cluster.cut_off(1)
            self.assertEqual(job.receive(0), [1])

    def test_call_that_keeps_moving_may_outlast_the_timeout(self):
        job = HostJob(self, _outlasts_the_timeout, (0, 1, 1))
        job.results()
        job.cluster.limit_rate("20mbit")
        for rank in range(3):
            job.send(rank)
        values, outlasted = zip(*job.results(), strict=True)
        self.assertEqual(values, ([0],) * 3)
        self.assertIn(True, outlasted)

    def test_ranks_may_differ_in_how_they_pass_their_tensors(self):
        for places in ((0, 1), (0, 1, 0, 2)):
            job = HostJob(self, _calls_in_every_guise, places)
            job.results()
            # This host receives faster than it sends, which a call in place must allow for.
            job.cluster.shell(1, "echo 4096 4096 4096 > /proc/sys/net/ipv4/tcp_wmem")
            for rank in range(len(places)):
                job.send(rank)
            self.assertEqual(job.results(), [[]] * len(places))

    def test_small_calls_that_outgrow_the_sockets_buffers(self):
        job = HostJob(self, _gathers_through_small_buffers, (0, 1, 2))
        job.results()
        for host in range(3):
            for kind in "rw":
                job.cluster.shell(host, f"echo 4096 4096 4096 > /proc/sys/net/ipv4/tcp_{kind}mem")
        for rank in range(3):
            job.send(rank)
        self.assertEqual(job.results(), [[]] * 3)

    def test_ranks_do_not_spin_where_they_compete_for_cpus(self):
        # The machine, CPUs and quotas of a host of two ranks and of a host of one, and which
        # of them is crowded.
        two, many, quota = {0, 1}, set(range(8)), cgroups.CpuQuota
        table = [
            (("a", two, []), ("a", two, []), (True, True)),
            (("a", two, []), ("b", two, []), (False, False)),
            (("a", {0}, []), ("a", many, []), (True, False)),
            (("a", {0}, []), ("a", {1}, []), (True, False)),
            (("a", many, [quota(1, 5)]), ("a", many, [quota(1, 6)]), (True, False)),
            (("a", many, [quota(2, 5)]), ("a", many, [quota(2, 5)]), (True, True)),
            (("a", many, [quota(2, 5)]), ("b", many, [quota(2, 5)]), (False, False)),
        ]
        layouts = [(first, first, second) for first, second, _ in table]
        found = HostJob(self, _is_crowded, (0, 0, 1), layouts).results()
        self.assertEqual(list(zip(*found[1:], strict=True)), [row[2] for row in table])

    def test_a_choice_of_interfaces_is_the_users(self):
        for environment in ({}, {"GLOO_SOCKET_IFNAME": "eth0"}):
            job = HostJob(self, _regroups, (0, 1))
            job.results()
            for host in range(2):
                job.cluster.shell(
                    host,
                    "ip link add name spare0 up type veth peer name spare1\n"
                    "ip address add 198.51.100.1/24 dev spare0",
                )
                job.send(host, environment)
            for result in job.results():
                if environment:
                    self.assertEqual(result, 2)
                else:
                    self.assertRegex(result, r"Rank 0 .* cannot tell .* GLOO_SOCKET_IFNAME")


if __name__ == "__main__":
    absltest.main()
