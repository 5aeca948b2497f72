"""Pytrees of either framework come apart and go back together unchanged."""

import collections
import dataclasses

import jax
from absl.testing import absltest

from jtcoll import _tree

Point = collections.namedtuple("Point", "x y")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: dict
    name: str = dataclasses.field(metadata={"static": True})


class TreeTest(absltest.TestCase):
    def test_round_trip_keeps_types_and_key_order(self):
        counts = collections.defaultdict(list, b=1)
        tree = {"z": Point(2, None), 3: Layer({"w": 3, "b": 4}, "top"), "a": (counts, [5])}
        leaves, structure = _tree.flatten(tree)
        self.assertEqual(leaves, [1, 5, 2, 4, 3])
        self.assertEqual(
            structure.paths(),
            ["['a'][0]['b']", "['a'][1][0]", "['z'].x", "[3].weights['b']", "[3].weights['w']"],
        )
        self.assertEqual(repr(structure.unflatten(leaves)), repr(tree))

    def test_opens_nodes_registered_with_torch(self):
        leaves, structure = _tree.flatten(collections.deque([1, [2]]))
        self.assertEqual(structure.paths(), ["[0]", "[1][0]"])
        self.assertEqual(structure.unflatten([-n for n in leaves]), collections.deque([-1, [-2]]))

    def test_anything_else_is_a_leaf(self):
        for leaf in ("text", {1, 2}, object()):
            self.assertEqual(_tree.flatten(leaf)[0], [leaf])


if __name__ == "__main__":
    absltest.main()
