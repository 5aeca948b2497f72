"""`reshard` on real ranks, and through it what links share with it: leaves, names and checks."""

import dataclasses
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from absl.testing import parameterized
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import jtcoll
from jtcoll import MismatchError, Source, testing
from jtcoll._engines import gloo_link, nccl
from jtcoll._engines.messages import Messages
from jtcoll._transfer import in_job, mover, needs, parcels, transfer
from tests.transfer import leaves


def counting(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


def sharded(array, dim=0):
    return leaves.as_dtensor(array, leaves.device_mesh((jtcoll.world().size,)), [Shard(dim)])


def check_random(seeds):
    for seed in seeds:
        rng, sent, results = leaves.random_transfer(seed)
        tree = {name: leaves.make(rng, array) for name, array in sent.items()}
        like = {name: leaves.make(rng, np.zeros_like(x)) for name, (_, x) in results.items()}
        got = jtcoll.reshard(tree, like, sources={name: s for name, (s, _) in results.items()})
        for name, (_, expected) in results.items():
            leaves.assert_holds(got[name], expected)
            if isinstance(like[name], torch.Tensor):
                assert got[name] is like[name]
            else:
                assert got[name].sharding == like[name].sharding


def bytes_received(action):
    """Of tensors, under a plan that an earlier run of `action` has made."""
    action()
    with mock.patch.object(Messages, "post", autospec=True, side_effect=Messages.post) as post:
        action()
    return sum(call.args[2].nbytes for call in post.call_args_list if not call.args[1])


class ReshardTest(testing.MultiProcessTestCase):
    world_size = 4

    @parameterized.parameters(range(3))
    def test_random_meshes_shardings_and_sources_match_numpy(self, block):
        check_random(range(40 * block, 40 * block + 40))

    def test_many_large_messages_in_every_direction(self):
        x = counting(4099, 4001)
        like = {
            "same": sharded(0 * x, 1),
            "turned": sharded(0 * x.T),
            "whole": torch.zeros(x.shape),
        }
        sources = {"same": "x", "turned": Source("x").T, "whole": "x"}
        jtcoll.reshard({"x": sharded(x)}, like, sources=sources)
        for name, expected in (("same", x), ("turned", x.T), ("whole", x)):
            leaves.assert_holds(like[name], expected)

    def test_fsdp2_over_tensor_parallelism_to_jax_and_back(self):
        def make(seed):
            torch.manual_seed(seed)
            return nn.Sequential(nn.Embedding(257, 6), nn.Linear(6, 8), nn.Linear(8, 1))

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        model, plan = make(0), {"1": ColwiseParallel(), "2": RowwiseParallel()}
        fully_shard(parallelize_module(model, mesh["model"], plan), mesh=mesh["data"])
        everywhere = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P())
        like = {
            name: jax.ShapeDtypeStruct(tuple(x.shape), jnp.float32, sharding=everywhere)
            for name, x in model.state_dict().items()
        }
        arrays = jtcoll.reshard(model.state_dict(), like)
        for name, expected in make(0).state_dict().items():
            leaves.assert_holds(arrays[name], expected.numpy())
        jtcoll.reshard(make(1).state_dict(), dict(model.named_parameters()))
        tokens = torch.tensor([0, 128, 129, 256])
        torch.testing.assert_close(model(tokens), make(1)(tokens))

    def test_meshes_of_some_of_the_ranks(self):
        x, first, second = counting(5, 3), DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [1, 2, 3])
        like = leaves.as_dtensor(0 * x, second, [Shard(1)])
        leaves.assert_holds(jtcoll.reshard(leaves.as_dtensor(x, first, [Shard(0)]), like), x)

    def test_ranks_may_have_different_names(self):
        rank = jtcoll.world().rank
        other = (rank + 1) % 4
        got = jtcoll.reshard(
            {rank: torch.arange(rank + 1)}, {str(other): torch.zeros(other + 1).long()}
        )
        self.assertEqual(got[str(other)].tolist(), list(range(other + 1)))

    def test_a_name_is_the_path_joined_by_dots(self):
        @dataclasses.dataclass
        class Layer:
            bias: torch.Tensor

        tree = types.MappingProxyType(
            {"a": [Layer(torch.tensor(1))], "it's\n": {7: torch.tensor(2)}}
        )
        got = jtcoll.reshard(tree, {"a.0.bias": 0, "it's\n.7": np.int64(0), "none": None})
        self.assertEqual(got, {"a.0.bias": 1, "it's\n.7": 2, "none": None})
        self.assertEqual(list(map(type, got.values()))[:2], [int, np.int64])

    @parameterized.parameters("bool", "uint16", "float8_e4m3fn", "float4_e2m1fn_x2", "complex128")
    def test_bits_are_kept(self, name):
        dtype, mesh = getattr(torch, name), leaves.device_mesh((4,))
        raw = torch.arange(8 * 3 * dtype.itemsize, dtype=torch.int32).view(8, -1)
        whole = (raw % (2 if dtype is torch.bool else 256)).byte().view(dtype)
        own = whole[2 * jtcoll.world().rank :][:2]
        tree = [DTensor.from_local(own, mesh, [Shard(0)], run_check=False) for _ in range(2)]
        like = [torch.empty(8, 3, dtype=dtype), torch.empty(3, 8, dtype=dtype)]
        jtcoll.reshard(tree, like, sources={"1": Source("1").T})
        self.assertTrue(like[0].view(torch.uint8).equal(whole.view(torch.uint8)))
        rows = like[1].view(torch.uint8).view(3, 8, -1).transpose(0, 1)
        self.assertTrue(rows.reshape(8, -1).equal(whole.view(torch.uint8)))

    def test_lazy_conjugates_and_expanded_sources(self):
        x = torch.tensor([1 + 2j, 3 - 1j])
        tree = {jtcoll.world().rank: [x.conj(), x.expand(3, 2)]}
        like = {0: [torch.zeros_like(x), x.new_zeros(3, 2).conj()]}
        jtcoll.reshard(tree, like)
        self.assertEqual(
            [each.tolist() for each in like[0]], [each.tolist() for each in tree.popitem()[1]]
        )

    @parameterized.parameters((torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32))
    def test_cast_rounds_once_and_the_narrower_type_travels(self, sent, wanted):
        x = counting(64, 64) / 7
        tree, like = sharded(x).to(sent), torch.zeros(64, 64, dtype=wanted)
        count = bytes_received(lambda: jtcoll.reshard(tree, like, cast=True))
        self.assertEqual(count, 2 * x.size * 3 // 4)
        self.assertTrue(like.equal(torch.tensor(x).to(sent).to(wanted)))

    def test_integers_are_narrowed_only_if_they_fit(self):
        tokens, like = sharded(np.arange(8)), {"tokens": jax.ShapeDtypeStruct((8,), jnp.int32)}
        got = jtcoll.reshard({"tokens": tokens}, like, cast=True)
        self.assertEqual(got["tokens"].tolist(), list(range(8)))
        tokens.to_local()[0] += (jtcoll.world().rank == 2) << 31
        with self.assertRaisesRegex(MismatchError, "rank 2 refused: 'tokens' holds 2147483652"):
            jtcoll.reshard({"tokens": tokens}, like, cast=True)
        with self.assertRaisesRegex(MismatchError, "holds -1, which does not fit in uint16"):
            jtcoll.reshard(np.int8(-1), np.uint16(0), cast=True)

    def test_tied_weights_travel_once(self):
        x = counting(3, 64)  # One rank's shard is empty.
        weight, own = sharded(x), torch.zeros(3, 64)
        once = bytes_received(lambda: jtcoll.reshard({"a": weight}, {"a": own}))
        tied = {"a": weight, "b": weight.detach()}
        for tree, like in (
            (tied, {"a": torch.zeros(3, 64), "b": torch.zeros(3, 64)}),
            (tied, {"a": own.zero_(), "b": own.detach()}),
            ({"b": weight}, {"a": own, "b": own}),
        ):
            self.assertEqual(bytes_received(lambda: jtcoll.reshard(tree, like)), once)  # noqa: B023
            for leaf in like.values():
                leaves.assert_holds(leaf, x)
        target = sharded(0 * x)
        leaves.assert_holds(jtcoll.reshard({"b": own}, {"a": target, "b": target})["a"], x)

    def test_like_may_share_memory_with_the_tree(self):
        x, y = counting(8, 8), -counting(8, 8)
        tree = {"x": sharded(x), "y": sharded(y)}
        with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError):
            jtcoll.reshard(tree, tree)
        jtcoll.reshard(tree, tree, sources={"x": Source("y").T, "y": "x"})
        leaves.assert_holds(tree["x"], y.T)
        leaves.assert_holds(tree["y"], x)

    def test_a_graph_that_saved_the_old_values_is_stale(self):
        weight = nn.Parameter(torch.zeros(1 << 16))
        loss = weight.square().sum()
        jtcoll.reshard({} if jtcoll.world().rank else {"w": torch.ones(1 << 16)}, {"w": weight})
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()

    def test_inference_tensors_are_written(self):
        with torch.inference_mode():
            like = torch.zeros(8)
        leaves.assert_holds(jtcoll.reshard(sharded(counting(8)), like), counting(8))

    def test_a_plan_is_made_once_for_each_layout(self):
        with mock.patch.object(needs, "find_needs", side_effect=needs.find_needs) as plan:
            for step in range(6):
                x = counting(6, 9) + step
                source = Source("cached")[:3] if step % 2 else Source("cached")[3:]
                got = jtcoll.reshard(
                    {"cached": sharded(x)}, torch.zeros(3, 9), sources={"": source}
                )
                leaves.assert_holds(got, x[:3] if step % 2 else x[3:])
            self.assertEqual(plan.call_count, 2)
            like = torch.zeros(3, 9) if jtcoll.world().rank else {}  # Only one rank's changes.
            jtcoll.reshard({"cached": sharded(x)}, like, sources={"": source})
            self.assertEqual(plan.call_count, 3)
        for size in range(20):
            jtcoll.reshard(torch.zeros(size), torch.zeros(size))
        self.assertLen(in_job._plans[jtcoll.world()].by_number, transfer._MOST_PLANS)

    def test_a_mismatch_names_the_leaves_and_writes_nothing(self):
        tree = {"layers": [{"kernel": torch.ones(2, 3), "bias": torch.ones(3)}], "n": 1, "ok": 1.0}
        like = {"ok": torch.zeros((), dtype=torch.float64)}
        if jtcoll.world().rank == 2:
            like |= {"layers.0.kernal": torch.zeros(2, 3), "layers.0.kernel": torch.zeros(3, 2)}
            like |= {"layers.0.bias": torch.zeros(3).half(), "n": torch.zeros(())}
        with self.assertRaises(MismatchError) as caught:
            jtcoll.reshard(tree, like)
        self.assertContainsInOrder(
            [
                "Nothing was written, as rank 2 refused",
                "'layers.0.bias': it is float16, and its source is float32. Pass cast=True",
                "'layers.0.kernal': no leaf is sent as 'layers.0.kernal'. The nearest are "
                "'layers.0.kernel'",
                "'layers.0.kernel': it has shape (3, 2), and its source has (2, 3)",
                "'n': it is float32, and its source is int64. cast=True converts only",
            ],
            str(caught.exception),
        )
        self.assertFalse(any(leaf.any() for leaf in like.values()))
        self.assertEqual(jtcoll.reshard(tree, {"ok": 0.0}), {"ok": 1.0})

    def test_plain_tensors_of_different_shapes_are_refused(self):
        with self.assertRaisesRegex(MismatchError, r"\(1,\) on rank 0, and as .*\(2,\) on rank 1"):
            jtcoll.reshard(torch.ones(1 + jtcoll.world().rank), torch.zeros(1))

    def test_tied_targets_need_one_source(self):
        own = torch.zeros(2)
        with self.assertRaisesRegex(MismatchError, "'b': it has the memory of 'a'"):
            jtcoll.reshard({"a": torch.ones(2), "b": torch.ones(2)}, {"a": own, "b": own})

    def test_one_rank_s_bad_argument_reaches_all_and_leaves_the_group_usable(self):
        x, mesh = torch.ones(2), leaves.device_mesh((4,))
        donated = jnp.ones(2)
        donated.delete()
        uneven = DTensor.from_local(x, mesh, [Shard(0)], shape=(4,), stride=(1,))
        for bad, kind, pattern in (
            ({"tree": {"p": DTensor.from_local(x, mesh, [Partial()])}}, ValueError, "'p'.*Partial"),
            ({"like": DTensor.from_local(x, mesh, [Partial("max")])}, ValueError, "Redistribute"),
            ({"tree": uneven}, ValueError, r"has shape \(2,\).*gives it \(1,\)"),
            ({"tree": nn.Linear(1, 1)}, TypeError, "state_dict"),
            ({"tree": {"a.b": x, "a": {"b": x}}}, ValueError, "Two leaves have the name 'a.b'"),
            ({"tree": x.to_sparse()}, TypeError, "sparse"),
            ({"tree": donated}, ValueError, "donated"),
            ({"tree": jax.random.key(0)}, TypeError, "key_data"),
            ({"tree": jax.ShapeDtypeStruct((2,), "f4")}, TypeError, "no values"),
            ({"like": x.to("meta")}, ValueError, "on meta"),
            ({"like": x[:1].expand(2)}, ValueError, "expand"),
            ({"sources": ["x"]}, TypeError, "sources must be"),
            ({"sources": lambda name: 1}, TypeError, "Give a Source"),
            ({"sources": lambda name: {}[name]}, KeyError, "''"),
            ({"cast": torch.float32}, TypeError, "True or False"),
        ):
            arguments = {"tree": x, "like": DTensor.from_local(x + 1, mesh, [Replicate()])}
            if jtcoll.world().rank != 1:
                bad, kind, pattern = (
                    {},
                    MismatchError,
                    f"rank 1 refused: {kind.__name__}.*{pattern}",
                )
            with self.assertRaisesRegex(kind, pattern):
                jtcoll.reshard(**arguments | bad)
        self.assertEqual(jtcoll.all_reduce(1), 4)

    def test_it_follows_asynchronous_calls(self):
        x = torch.ones(1 << 20)
        work = jtcoll.all_reduce(x, out=x, async_op=True)
        self.assertEqual(jtcoll.reshard(x, torch.zeros_like(x)).unique().tolist(), [4])
        work.wait()

    def test_the_rounds_that_nccl_takes(self):
        """NCCL's engine runs here over gloo, on CPU tensors. That says nothing of a GPU."""
        group = jtcoll.world().split(0)
        executor, cpu = group._executor, torch.device("cpu")
        backend = gloo_link.connect_backend(executor.channel)
        engine = nccl.StreamOrderedEngine(executor.channel, executor.messages, backend, cpu)
        move = transfer.Transfer._move
        with (
            mock.patch.object(in_job, "resolve", return_value=group),
            mock.patch.dict(executor._engines, {cpu: engine}),
            mock.patch.object(transfer.Transfer, "_move", lambda *a: move(*a[:2], cpu)),
            mock.patch.object(mover, "move_through_host", side_effect=AssertionError),
            mock.patch.object(mover, "_LANES_IN_A_ROUND", 3),
            mock.patch.object(parcels, "_FUSED_BYTES", 64),
        ):
            check_random(range(200, 215))
        jtcoll.barrier()
        group.close()


if __name__ == "__main__":
    testing.main()
