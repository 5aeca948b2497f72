"""The meaning of messages and ragged collectives. It is a part of `suite.Results`."""

import collections
import dataclasses
import os
import random
import time
from unittest import mock

import numpy as np
import torch

import jtcoll
from tests.conformance import reference
from tests.faults.processes import eventually

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor


class Transfers:
    def send_on(self, x, **options):
        return jtcoll.send(x, (self.rank + 1) % self.size, group=self.group, **options)

    def receive(self, like, **options):
        return jtcoll.recv(like, self.previous, group=self.group, **options)

    @property
    def previous(self):
        return (self.rank - 1) % self.size

    def test_every_rank_sends_first_and_may_then_change_its_tensor(self):
        shapes = [(), (0, 3), (5,), (8192,), (8193,), (700, 301), (1,) * 9]
        dtypes = [torch.float32, torch.bool, torch.bfloat16, torch.complex128, torch.int64]
        cases = [self.inputs(shape, dtype) for shape in shapes for dtype in dtypes]
        for inputs in cases:
            x = inputs[self.rank].clone()
            self.assertEqual(self.send_on(x), 0)
            x.zero_()
        for i, inputs in enumerate(cases):
            like = (None, inputs[0], inputs[0].to("meta"))[i % 3]
            self.assertSameBits(self.receive(like), inputs[self.previous])

    def test_messages_pair_by_tag_and_keep_no_order_with_collectives(self):
        for tag in (2**31 - 1, 0, 7):
            self.send_on(torch.full((20_000,), tag), tag=tag)
        jtcoll.barrier(group=self.group)
        for tag in (7, 2**31 - 1, 0):
            self.assertEqual(self.receive(None, tag=tag)[-1], tag)

    def test_messages_take_any_layout_and_write_only_into_out(self):
        inputs = self.inputs((300, 40), torch.complex64)
        self.send_on(inputs[self.rank].T.conj())
        whole = torch.zeros(40, 600, dtype=torch.complex64)
        out = whole[:, ::2]
        self.assertIs(self.receive(out, out=out), out)
        self.assertSameBits(out, inputs[self.previous].T.conj().resolve_conj())
        self.assertFalse(whole[:, 1::2].any())

    def test_pytree_of_unknown_structure(self):
        x = torch.arange(3)
        self.send_on({"z": [x, None, (2.5,)], 3: Pair(np.int8(4), np.ones(2)), "b": Batch(x)})
        self.send_on(None)
        tree = self.receive(None)
        self.assertEqual(list(tree), ["z", 3, "b"])
        self.assertEqual(tree["z"][1:], [None, (2.5,)])
        self.assertEqual((type(tree[3]["left"]), tree[3]["left"]), (np.int8, 4))
        np.testing.assert_array_equal(tree[3]["right"], np.ones(2), strict=True)
        self.assertSameBits(tree["b"]["ids"], x)
        self.assertIsNone(self.receive(None))

    def test_message_that_does_not_fit_is_dropped_and_the_next_arrives(self):
        large, out = torch.ones(50_000), torch.zeros(3, 2)
        for x, like, text in (
            (torch.ones(2, 3), out, r"x: float32\[2, 3\] where .* x: float32\[3, 2\]"),
            (large, large.int(), "float32.* where .*int32"),
            ({"a": large, "b": 1}, {"a": large, "c": 1}, r"x\['b'\].* where .*x\['c'\]"),
            ([large, large], [large], r"x\[0\]"),
        ):
            self.send_on(x)
            self.send_on({"b": 2, "a": 1})
            with self.assertRaisesRegex(jtcoll.MismatchError, text):
                self.receive(like, out=out if like is out else None)
            self.assertEqual(self.receive({"a": 0, "b": 0}), {"a": 1, "b": 2})
        self.assertFalse(out.any())

    def test_asynchronous_messages(self):
        inputs = self.inputs((100_000,))
        first, second = self.receive(None, async_op=True), self.receive(inputs[0], async_op=True)
        sends = [self.send_on(x, async_op=True) for x in ({"n": 1}, inputs[self.rank])]
        self.assertSameBits(second.wait(), inputs[self.previous])
        self.assertEqual(first.wait(), {"n": 1})
        self.assertEqual([each.wait() for each in sends], [0, 0])

    @mock.patch.dict(os.environ, JTCOLL_SEND_BUFFER_BYTES="0")
    def test_asynchronous_receive_goes_on_while_its_rank_waits_for_another_message(self):
        inputs = self.inputs((100_000,))
        arriving = self.receive([inputs[0]], async_op=True)
        if self.rank:
            time.sleep(0.1)  # By then rank 0 is blocked on the later message.
        self.send_on([inputs[self.rank]])
        sending = self.send_on(1, tag=1, async_op=True)
        self.assertEqual((self.receive(0, tag=1), sending.wait()), (1, 0))
        self.assertSameBits(arriving.wait()[0], inputs[self.previous])

    @mock.patch.dict(os.environ, JTCOLL_SEND_BUFFER_BYTES="0")
    def test_asynchronous_send_keeps_the_memory_that_its_tensor_had(self):
        inputs = self.inputs((9 << 20,))
        x = inputs[self.rank].clone()
        sending = self.send_on(x, async_op=True)
        x.data = torch.zeros_like(x)
        jtcoll.barrier(group=self.group)
        self.assertSameBits(self.receive(x), inputs[self.previous])
        sending.wait()

    def test_send_is_done_before_it_is_received(self):
        inputs = self.inputs((100_000,))
        x = inputs[self.rank].clone()
        self.assertTrue(eventually(self.send_on(x, async_op=True).done))
        x.zero_()
        jtcoll.barrier(group=self.group)
        self.assertSameBits(self.receive(x), inputs[self.previous])

    def test_tensor_whose_storage_was_freed_is_refused_before_anything_travels(self):
        good, freed = self.inputs((4,))[0], self.inputs((4,))[0].clone()
        freed.untyped_storage().resize_(0)
        for call in (
            lambda: self.send_on([good, freed]),
            lambda: self.receive(good, out=freed),
            lambda: jtcoll.ragged_all_gather(freed, group=self.group),
        ):
            with self.assertRaisesRegex(TypeError, "freed"):
                call()
        self.send_on(good)
        self.assertSameBits(self.receive(good), good)

    def test_ragged_calls_with_random_sizes(self):
        chance, ranks = random.Random(0), range(self.size)
        for case in range(12):
            most = chance.choice([0, 1, 5, 3000])
            sizes = [[chance.choice([0, chance.randint(0, most)]) for _ in ranks] for _ in ranks]
            dtype, spare = chance.choice([torch.float32, torch.uint8, torch.float16]), case % 3
            rows = [reference.random_tensor((sum(sizes[r]) + spare, 7), dtype, r) for r in ranks]
            parts = [rows[r].split([*sizes[r], spare])[self.rank] for r in ranks]
            padding = rows[0].new_zeros(spare, 7)
            capacity = sum(map(len, parts)) + spare if spare else None
            x = rows[self.rank].T.contiguous().T if case % 2 else rows[self.rank]
            given = (list, torch.tensor, np.array)[(case + self.rank) % 3](sizes[self.rank])
            y, received = jtcoll.ragged_all_to_all(x, given, capacity=capacity, group=self.group)
            self.assertSameBits(y, torch.cat([*parts, padding]))
            self.assertEqual(received.tolist(), [len(part) for part in parts])

            size, tree = sizes[self.rank][0], {"x": x, "first": x[:, 0].double()}
            work = jtcoll.ragged_all_gather(tree, size, group=self.group, async_op=True)
            back, _ = jtcoll.ragged_all_to_all(y, received, group=self.group)
            self.assertSameBits(back, x[: len(x) - spare])
            gathered, received = work.wait()
            expected = torch.cat([rows[r][: sizes[r][0]] for r in ranks])
            self.assertSameBits(gathered["x"], expected)
            self.assertSameBits(gathered["first"], expected[:, 0].double())
            self.assertEqual(received.tolist(), [sizes[r][0] for r in ranks])

    def test_ragged_rows_with_gaps_at_an_odd_address(self):
        group = jtcoll.world()
        memory = torch.arange(13, dtype=torch.float64) + 100 * group.rank
        x = torch.frombuffer(memory.numpy(), dtype=torch.complex128, offset=8)[::2]
        y, _ = jtcoll.ragged_all_gather(x)
        expected = [
            complex(i, i + 1) + 100 * r * (1 + 1j) for r in range(group.size) for i in (1, 5, 9)
        ]
        self.assertEqual(y.tolist(), expected)

    def test_ragged_call_with_large_parts(self):
        lengths = [140_000 + rank for rank in range(self.size)]
        rows = [torch.arange(sum(lengths), dtype=torch.int32) + rank for rank in range(self.size)]
        expected = torch.cat([each.split(lengths)[self.rank] for each in rows])
        x = [rows[self.rank]] if self.rank % 2 else rows[self.rank]
        y, _ = jtcoll.ragged_all_to_all(x, lengths, group=self.group)
        self.assertSameBits(y[0] if self.rank % 2 else y, expected)

    def test_one_ranks_wrong_sizes_raise_on_every_rank(self):
        x, last = torch.ones(self.size, 2), self.size - 1
        good = {"sizes": [1] * self.size}
        for wrong, text in (
            ({"sizes": [-1] + [1] * last}, "negative"),
            ({"sizes": [2] + [1] * last}, f"only {self.size} rows"),
            ({"sizes": [2**70] * self.size}, f"only {self.size} rows"),
            ({"sizes": torch.full((self.size,), 2**62)}, f"only {self.size} rows"),
            (good | {"capacity": last}, f"capacity is {last}"),
        ):
            with self.assertRaisesRegex(ValueError, f"rank {last}.*{text}"):
                options = wrong if self.rank == last else good
                jtcoll.ragged_all_to_all(x, group=self.group, **options)
        with self.assertRaisesRegex(ValueError, f"rank {last} gave size=-2"):
            jtcoll.ragged_all_gather(x, -2 if self.rank == last else None, group=self.group)
        self.assertLen(jtcoll.ragged_all_gather(x, group=self.group)[0], self.size**2)
