"""Pytrees of either framework, taken apart and rebuilt with their key order and types.

Neither framework's own utilities will do: JAX's sort dict keys and would import JAX into Torch-only
programs, and Torch's do not know the nodes registered with JAX.
"""

import ast
import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jtcoll._compat import pytree
from jtcoll._core import containers, tree_keys

_FLAT_INDEX = "[<flat index "  # How JAX labels the children of a node that gives no keys.


class _Node(NamedTuple):
    labels: Sequence[Any]  # For each child: an index, a key in brackets, or ".field".
    children: Sequence[Any]  # In a Structure, each is a _Node, or None for a leaf.
    rebuild: Callable[[list[Any]], Any]
    auxiliary: Any = None  # The part of a registered node's auxiliary data that may hold names.
    order: Sequence[int] | None = None  # For a mapping, each child's place among its own keys.


class Structure:
    """What is left of a pytree without its leaves."""

    def __init__(self, root: _Node | None) -> None:
        self._root = root

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        return leaves[0] if self._root is None else _rebuild(self._root, iter(leaves))

    def paths(self) -> list[str]:
        """Each leaf's path, such as `['layers'][0].bias`. A bare leaf's is empty."""
        return self._joined_labels(_step, "")

    def names(self) -> list[str]:
        """Each leaf's path as a state dict has it, such as `layers.0.bias`."""
        return self._joined_labels(_name, ".")

    def _joined_labels(self, spell: Callable[[Any], str], separator: str) -> list[str]:
        if self._root is None:
            return [""]
        paths: list[str] = []
        _add_paths(self._root, "", paths, spell, separator)
        return paths

    def outline(self) -> Any:
        """The containers as nested lists of `[kind, labels, children]`, with each leaf's index."""
        return _outline(self._root, [0])

    def auxiliary_names(self) -> list[tuple[str, str]]:
        """The names that registered nodes keep in their auxiliary data, each with its node's path.

        Such names do not show in the leaves' paths. Two trees hold the same leaves in the same
        order only if they agree on these as well.
        """
        names: list[tuple[str, str]] = []
        if self._root is not None:
            _add_auxiliary_names(self._root, "", names)
        return names


def flatten(tree: Any, *, unregistered: bool = False) -> tuple[list[Any], Structure]:
    """Returns the leaves, in an order that does not depend on the order of a mapping's keys.

    None is an empty node, as in JAX. With `unregistered`, it also opens the containers that both
    frameworks take for leaves, such as any Mapping or dataclass. Those are rebuilt by copying, so
    the Structure then keeps them and their leaves alive.
    """
    leaves: list[Any] = []
    return leaves, Structure(_descend(tree, leaves, unregistered))


def _descend(tree: Any, leaves: list[Any], unregistered: bool) -> _Node | None:
    node = None
    if not isinstance(tree, torch.Tensor):
        node = _open(tree)
        if node is None and unregistered:
            node = _open_unregistered(tree)
    if node is None:
        leaves.append(tree)
        return None
    below: list[_Node | None]
    if set(map(type, node.children)) == {torch.Tensor}:  # Saves a call for each child.
        leaves.extend(node.children)
        below = [None] * len(node.children)
    else:
        below = [_descend(child, leaves, unregistered) for child in node.children]
    return _Node(node.labels, below, node.rebuild, node.auxiliary, node.order)


def _open(tree: Any) -> _Node | None:
    kind = type(tree)
    if kind is list or kind is tuple:
        return _Node(range(len(tree)), tree, kind)
    if kind is dict or kind is collections.OrderedDict:
        return _open_mapping(tree, kind)
    if kind is collections.defaultdict:
        return _open_mapping(tree, functools.partial(kind, tree.default_factory))
    if tree is None:
        return _Node((), (), _none)
    if isinstance(tree, tuple) and hasattr(kind, "_fields"):
        return _Node([f".{name}" for name in kind._fields], tree, lambda new: kind(*new))
    node = _open_jax_node(tree) or pytree.open_torch_node(tree)
    if node is None:
        return None
    if node.keys:
        return _sorted_by_key(node.keys, node.children, node.rebuild)
    return _Node(node.labels, node.children, node.rebuild, _where_names_may_be(tree, node))


def _open_mapping(tree: Mapping[Any, Any], make: Callable[[Any], Any]) -> _Node:
    keys = list(tree)
    values = [tree[key] for key in keys]
    return _sorted_by_key(keys, values, lambda new: make(list(zip(keys, new, strict=True))))


def _sorted_by_key(
    keys: Sequence[Any], values: Sequence[Any], rebuild: Callable[[list[Any]], Any]
) -> _Node:
    """Sorts a mapping's children by key. `rebuild` gets them back in their original order."""
    texts = [tree_keys.text_of(key) for key in keys]
    order = sorted(range(len(keys)), key=lambda i: texts[i])

    def rebuild_unsorted(children: list[Any]) -> Any:
        unsorted = list(children)
        for i, child in zip(order, children, strict=True):
            unsorted[i] = child
        return rebuild(unsorted)

    return _Node(
        [f"[{texts[i]}]" for i in order], [values[i] for i in order], rebuild_unsorted, order=order
    )


def _open_jax_node(tree: Any) -> pytree.RegisteredNode | None:
    jax = sys.modules.get("jax")
    if jax is None or torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace JAX's registry.
        return None
    util = jax.tree_util
    if isinstance(tree, jax.Array) or util.all_leaves([tree]):
        return None
    keyed, treedef = util.tree_flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    steps = [path[0] for path, _ in keyed]
    is_mapping = all(isinstance(step, util.DictKey) for step in steps)
    return pytree.RegisteredNode(
        labels=[util.keystr(path) for path, _ in keyed],
        children=[child for _, child in keyed],
        rebuild=treedef.unflatten,
        auxiliary=treedef.node_data()[1],
        positional=all(isinstance(s, (util.SequenceKey, util.FlattenedIndexKey)) for s in steps),
        keys=[step.key for step in steps] if is_mapping else None,
    )


def _where_names_may_be(tree: Any, node: pytree.RegisteredNode) -> Any:
    """The part of a node's auxiliary data that could say what its children mean."""
    if not node.children:
        return None
    if node.positional or not dataclasses.is_dataclass(tree):
        return node.auxiliary
    # A static field that holds one value, such as a run's name, may differ between ranks.
    static = [f.name for f in dataclasses.fields(tree) if f".{f.name}" not in node.labels]
    values = [getattr(tree, name, None) for name in static]
    return [value for value in values if isinstance(value, (tuple, list, Mapping))]


def _open_unregistered(tree: Any) -> _Node | None:
    if isinstance(tree, (type, torch.nn.Module)):  # Either can be a dataclass too.
        return None
    if isinstance(tree, Mapping):
        return _open_mapping(tree, functools.partial(containers.with_items, tree))
    if isinstance(tree, (list, tuple, collections.UserList)):
        return _Node(range(len(tree)), tree, functools.partial(containers.with_elements, tree))
    if dataclasses.is_dataclass(tree):
        names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
    elif isinstance(tree, types.SimpleNamespace):
        names = sorted(vars(tree))
    else:
        return None
    return _Node(
        [f".{name}" for name in names],
        [getattr(tree, name) for name in names],
        functools.partial(containers.with_attributes, tree, names),
    )


def _rebuild(node: _Node, leaves: Iterator[Any]) -> Any:
    return node.rebuild(
        [next(leaves) if child is None else _rebuild(child, leaves) for child in node.children]
    )


def _outline(node: _Node | None, count: list[int]) -> Any:
    """`count` holds the number of leaves so far."""
    if node is None:
        count[0] += 1
        return count[0] - 1
    children = [_outline(child, count) for child in node.children]
    if node.order is not None:
        own_order = sorted(range(len(children)), key=lambda i: node.order[i])  # type: ignore[index]
        return ["dict", [node.labels[i] for i in own_order], [children[i] for i in own_order]]
    if node.rebuild is _none:
        return None
    if any(str(label).startswith(".") for label in node.labels):
        return ["dict", [_step(label) for label in node.labels], children]
    return ["tuple" if node.rebuild is tuple else "list", [], children]


def _none(_: list[Any]) -> None:
    return None


def _step(label: Any) -> str:
    return f"[{label}]" if type(label) is int else str(label)


def _add_paths(
    node: _Node, prefix: str, paths: list[str], spell: Callable[[Any], str], separator: str
) -> None:
    for label, child in zip(node.labels, node.children, strict=True):
        if child is None:
            paths.append(prefix + spell(label))
        else:
            _add_paths(child, prefix + spell(label) + separator, paths, spell, separator)


def _name(label: Any) -> str:
    if type(label) is int:
        return str(label)
    text: str = label
    if text.startswith(("['", '["')):  # A string. Only one with escapes needs to be parsed.
        return str(ast.literal_eval(text[1:-1])) if "\\" in text else text[2:-2]
    if text.startswith(_FLAT_INDEX):
        return text[len(_FLAT_INDEX) : -2]
    return text[1:-1] if text.startswith("[") else text.removeprefix(".")


def _add_auxiliary_names(node: _Node, path: str, names: list[tuple[str, str]]) -> None:
    if node.auxiliary is not None:
        names.extend((path, name) for name in tree_keys.names_in(node.auxiliary, node.labels))
    for label, child in zip(node.labels, node.children, strict=True):
        if child is not None:
            _add_auxiliary_names(child, path + _step(label), names)
