"""Torch's registry of pytree nodes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils import _pytree

# A container's labels, its children, and the function that builds it from new children.
Opened = tuple[Sequence[Any], Sequence[Any], Callable[[list[Any]], Any]]


def open_torch_node(tree: Any) -> Opened | None:
    """Opens one level of a container that is registered with Torch. Returns None for a leaf."""
    node = _pytree.SUPPORTED_NODES.get(type(tree))
    if node is None:
        return None
    children, context = node.flatten_fn(tree)
    labels: Sequence[Any] = range(len(children))
    if node.flatten_with_keys_fn is not None:
        labels = [str(key) for key, _ in node.flatten_with_keys_fn(tree)[0]]
    return labels, children, lambda new: node.unflatten_fn(new, context)
