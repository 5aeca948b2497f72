"""Process groups made by their members alone, which torch.distributed.new_group cannot do.

new_group names a group from a count of earlier ones, so ranks that were in different groups before
disagree on the name and hang. Before Torch 2.13 it also sorts the ranks.
"""

import contextlib
import ctypes
import datetime
import functools
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from jtcoll.errors import JtcollError

AllgatherOptions = distributed_c10d.AllgatherOptions

_UNUSED_TAG = 2**31 - 1

# Not a WeakSet, whose callback is written in Python and so can swallow a Ctrl-C.
_owners: set[weakref.ref[object]] = set()


def is_registered(group: dist.ProcessGroup) -> bool:
    """Whether torch.distributed knows it: made through its functions, and not yet destroyed."""
    return group in distributed_c10d._world.pg_map


def new_subgroup(
    parent: dist.ProcessGroup,
    members: Sequence[int],
    name: str,
    timeout: datetime.timedelta,
    *,
    device: torch.device | None = None,
    store: dist.Store | None = None,
) -> dist.ProcessGroup:
    """Registers a group of `parent`'s ranks `members`, in that order, with the same backend.

    With a `device`, NCCL connects on it at once. `store` must have the default store's keys.
    """
    ranks = [dist.get_global_rank(parent, member) for member in members]
    default = distributed_c10d._get_default_group()
    # With a bound device, NCCL would split the default communicator, which needs every rank.
    bound_device, default.bound_device_id = default.bound_device_id, None
    try:
        group: dist.ProcessGroup
        group, _ = distributed_c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            ranks,
            dist.Backend(dist.get_backend(parent)),
            store or distributed_c10d._get_default_store(),
            name,  # type: ignore[arg-type, unused-ignore]
            timeout=timeout,
            device_id=device,
        )
    finally:
        default.bound_device_id = bound_device
    distributed_c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    leak_in_forked_children(group)
    return group


class _OwnRanks(dict[int, int]):
    """Torch's table from global ranks to a group's, for a group whose callers use its own numbers.

    Two of Torch's functions look for this process in it by its rank in the default group. They are
    told where it is, and every other caller sees each number stand for itself.
    """

    def __init__(self, rank: int, global_ranks: Sequence[int | None]) -> None:
        super().__init__((each, each) for each in range(len(global_ranks)))
        self._rank, self._global_ranks = rank, global_ranks

    def __contains__(self, rank: object) -> bool:
        return _is_asked_by("get_rank") or super().__contains__(rank)

    def __getitem__(self, rank: int) -> int:
        return self._rank if _is_asked_by("get_rank") else super().__getitem__(rank)

    def keys(self) -> Any:
        if not _is_asked_by("from_group"):
            return super().keys()
        known = self._global_ranks
        if None in known or len(set(known)) < len(known) or known[self._rank] != dist.get_rank():
            raise JtcollError(
                "A DeviceMesh needs ranks of one default group. Call dist.init_process_group on "
                "all of them before the first use of Group.process_group."
            )
        return known


def _is_asked_by(function: str) -> bool:
    """Whether the table's caller was called by this function of Torch's."""
    caller = sys._getframe(2).f_back
    return (
        caller is not None
        and caller.f_code.co_name == function
        and caller.f_globals.get("__name__", "").startswith("torch.distributed")
    )


def register(
    backend: str,
    store: dist.Store,
    rank: int,
    global_ranks: Sequence[Any],
    name: str,
    timeout: datetime.timedelta,
    *,
    own_numbers: bool,
) -> dist.ProcessGroup:
    """Has a backend make a group, with or without a default group.

    With `own_numbers`, arguments such as `src` count in this group, and not in the default one.
    """
    group: dist.ProcessGroup
    # Given no ranks, Torch does not consult the default group.
    group, _ = distributed_c10d._new_process_group_helper(
        len(global_ranks),
        rank,
        [],
        dist.Backend(backend),
        store,
        name,  # type: ignore[arg-type, unused-ignore]
        timeout=timeout,
    )
    distributed_c10d._world.pg_group_ranks[group] = (
        _OwnRanks(rank, global_ranks)
        if own_numbers
        else {each: i for i, each in enumerate(global_ranks)}
    )
    return group


def abort(group: dist.ProcessGroup) -> None:
    """Fails a group's calls. Gloo has no abort of its own, so its connections are cut."""
    if type(group) is not dist.ProcessGroup:
        return group.abort()
    peers = [rank for rank in range(group.size()) if rank != group.rank()]
    for backend in {group._get_backend(device) for device in group._device_types}:
        if backend.name() == "gloo":
            disconnect_gloo(backend, peers)
        else:
            backend.abort()
    return None


def new_gloo_backend(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: datetime.timedelta,
    address: str | None,
    *,
    lazy: bool = False,
) -> Any:
    """Connects from `address`. None leaves that to GLOO_SOCKET_IFNAME, or else the host's name.

    With `lazy` and an address, two ranks connect only at their first transfer.
    """
    gloo: Any = dist.ProcessGroupGloo
    if address is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=lazy)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def disconnect_gloo(backend: Any, peers: Iterable[int]) -> None:
    """Gloo closes its connections, and fails all that is in flight, when a receive times out."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            _receive_nothing(backend, peer).wait(datetime.timedelta(milliseconds=1))


def is_connected(backend: Any, peer: int) -> bool:
    """Gloo refuses to start a receive on a connection that has ended."""
    try:
        _receive_nothing(backend, peer)
    except RuntimeError:
        return False
    return True


def _receive_nothing(backend: Any, peer: int) -> Any:
    return backend.recv([torch.empty(1, dtype=torch.uint8, device="cpu")], peer, _UNUSED_TAG)


@functools.cache
def nccl_interface() -> str | None:
    """Call it as NCCL starts. NCCL keeps the network interface that it first starts with."""
    return os.environ.get("NCCL_SOCKET_IFNAME")


def new_nccl_backend(
    store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, name: str
) -> Any:
    """Returns an NCCL backend, which connects at its first collective."""
    nccl_interface()
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.group_name = f"jtcoll-{name}"  # type: ignore[assignment, unused-ignore]
    return dist.ProcessGroupNCCL(store, rank, size, options)


def new_ucc_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    return dist.ProcessGroupUCC(store, rank, size, timeout=timeout)


def mpi_place() -> tuple[int, int]:
    """This process's rank in MPI's world, and that world's size."""
    world = dist.ProcessGroupMPI.create([])
    return world.rank(), world.size()


def new_mpi_backend(size: int) -> Any:
    """MPI's world, on a communicator of its own."""
    return dist.ProcessGroupMPI.create(list(range(size)))


def set_timeout(backend: Any, timeout: datetime.timedelta) -> None:
    backend._set_default_timeout(timeout)


def all_gather(
    backend: Any, out: torch.Tensor, own: torch.Tensor, options: Any
) -> dist.Work | None:
    work: dist.Work | None = backend._allgather_base(out, own, options)
    return work


def reduce_scatter(
    backend: Any, out: torch.Tensor, x: torch.Tensor, options: Any
) -> dist.Work | None:
    work: dist.Work | None = backend._reduce_scatter_base(out, x, options)
    return work


def leak_in_forked_children(owner: object) -> None:
    """Keeps a forked child from destroying the owner of a backend.

    A backend's destructor awaits threads that the child lacks. Gloo's edits the parent's epoll set.
    """
    _owners.add(weakref.ref(owner, _owners.discard))


def leak(value: object) -> None:
    """Keeps an object's destructor from ever running, even as the interpreter ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _leak_owners() -> None:
    for owner in _owners.copy():
        leak(owner())


os.register_at_fork(after_in_child=_leak_owners)
