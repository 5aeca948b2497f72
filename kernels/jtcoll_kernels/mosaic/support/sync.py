"""signal, wait and barrier on int32 counters in global memory.

A Pallas thread is a warpgroup of 128 lanes. One lane touches each counter, and a warpgroup
barrier extends its release or acquire to the other lanes. It is `barrier` and never `bar`, which
needs a whole warp at one instruction: LLVM may copy inline PTX into diverging branches.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from jtcoll_kernels.mosaic.support import emit, status
from jtcoll_kernels.mosaic.support.emit import REF, SCALAR, Ref, Value
from jtcoll_kernels.mosaic.support.status import Outcome

MAX_BARRIER_RANKS = status.UNKNOWN_RANK


def milliseconds(seconds: float) -> int:
    """Returns a timeout as the waits take it. An int32 holds 24 days."""
    return min(math.ceil(seconds * 1000), 2**31 - 1)


def signal(counter: Ref, inc: int | jax.Array) -> None:
    """Adds `inc` to a counter, after this thread's earlier reads and writes."""
    plgpu.inline_mgpu(arg_types=(REF, SCALAR))(Signal())(counter, jnp.int32(inc))


def wait(
    counter: Ref, value: int | jax.Array, *, decrement: bool, timeout_ms: int | jax.Array
) -> None:
    """Waits until a counter is at least `value`. On failure, reports it and ends the block."""
    operands = (counter, jnp.int32(value), jnp.int32(timeout_ms))
    plgpu.inline_mgpu(arg_types=(REF, SCALAR, SCALAR))(Wait(decrement))(*operands)


def barrier(counters: Sequence[Ref], rank: int, *, timeout_ms: int | jax.Array) -> None:
    """Meets one block of every other rank. `counters[r][p]` counts the arrivals of p at r."""
    arg_types = (SCALAR, *[REF] * len(counters))
    plgpu.inline_mgpu(arg_types=arg_types)(Barrier(rank))(jnp.int32(timeout_ms), *counters)


@dataclasses.dataclass(frozen=True)
class Signal:
    def __call__(self, _: Any, counter: Value, inc: Any) -> None:
        emit.ptx(
            """
            barrier.sync {group}, 128;
            @{active} red.release.sys.global.add.s32 [{counter}], {inc};
            """,
            group=_group(),
            active=_is_first_lane(),
            counter=emit.address_of(counter),
            inc=emit.scalar(inc),
        )


@dataclasses.dataclass(frozen=True)
class Wait:
    decrement: bool

    def __call__(self, _: Any, counter: Value, value: Any, timeout_ms: Any) -> None:
        # Several blocks may wait on one counter, so only a successful exchange takes from it.
        take = """
            sub.s32 rest, seen, {value};
            atom.relaxed.sys.global.cas.b32 rest, [{counter}], seen, rest;
            setp.ne.s32 p, rest, seen;
            @p bra SPIN;
        """
        emit.ptx(
            _waiting(when_ready=take if self.decrement else ""),
            group=_group(),
            active=_is_first_lane(),
            counter=emit.address_of(counter),
            value=emit.scalar(value),
            timeout_ms=emit.scalar(timeout_ms),
            status=emit.i64(status.current_address()),
            column=emit.i32(status.UNKNOWN_RANK),
        )


@dataclasses.dataclass(frozen=True)
class Barrier:
    """Lane p signals rank p and waits for it, so the peers are met in parallel.

    A rank that gives up makes its counters negative on every rank. Otherwise its next kernel,
    already queued, would let a late peer through to data that has since been overwritten.
    """

    rank: int

    def __call__(self, _: Any, timeout_ms: Any, *counters: Value) -> None:
        lane = emit.lane()
        is_rank = arith.cmpi(arith.CmpIPredicate.ult, lane, emit.i32(len(counters)))
        is_other = arith.cmpi(arith.CmpIPredicate.ne, lane, emit.i32(self.rank))
        addresses = [emit.address_of(ref) for ref in counters]
        theirs = addresses[0]
        for peer, address in enumerate(addresses[1:], 1):
            is_peer = arith.cmpi(arith.CmpIPredicate.eq, lane, emit.i32(peer))
            theirs = arith.select(is_peer, address, theirs)
        emit.ptx(
            _waiting(
                first="""
                    barrier.sync {group}, 128;
                    @{active} red.release.sys.global.add.s32 [{theirs}], 1;
                """,
                when_ready="red.relaxed.sys.global.add.s32 [{counter}], -1;",
                when_not_ready=f"""
                    setp.lt.s32 p, seen, 0;
                    selp.b32 outcome, {Outcome.BROKEN:d}, outcome, p;
                    @p bra JOIN;
                """,
                on_failure="""
                    @{active} red.relaxed.sys.global.or.b32 [{theirs}], 0x80000000;
                    @failed red.relaxed.sys.global.or.b32 [{counter}], 0x80000000;
                """,
            ),
            group=_group(),
            active=arith.andi(is_rank, is_other),
            theirs=arith.addi(theirs, emit.i64(4 * self.rank)),
            counter=arith.addi(addresses[self.rank], emit.widen(arith.muli(lane, emit.i32(4)))),
            value=emit.i32(1),
            timeout_ms=emit.scalar(timeout_ms),
            status=emit.i64(status.current_address()),
            column=lane,
        )


def _waiting(
    *, when_ready: str, first: str = "", when_not_ready: str = "", on_failure: str = ""
) -> str:
    """Returns PTX in which each active lane spins on its counter, and all lanes then agree.

    The clock and the host's STOP flag, which is a trip over PCIe, are read every 1024 spins.

    A failed block exits, so that it never signals for work that it has not done. If other
    warpgroups could be waiting for it with no deadline, it traps instead.
    """
    return f"""
        .reg .pred p, failed;
        .reg .b32 seen, rest, spins, outcome;
        .reg .b64 now, deadline, entry;
        {first}
        mov.b32 outcome, {Outcome.PASSED:d};
        @!{{active}} bra JOIN;
        mov.b32 spins, 0;
        mov.u64 now, %globaltimer;
        mad.wide.u32 deadline, {{timeout_ms}}, 1000000, now;
    SPIN:
        ld.acquire.sys.global.s32 seen, [{{counter}}];
        setp.ge.s32 p, seen, {{value}};
        @p bra READY;
        {when_not_ready}
        add.s32 spins, spins, 1;
        and.b32 spins, spins, 1023;
        setp.ne.s32 p, spins, 0;
        @p bra SPIN;
        ld.relaxed.sys.global.s32 seen, [{{status}}+{4 * status.STOP}];
        setp.ne.s32 p, seen, 0;
        selp.b32 outcome, {Outcome.STOPPED:d}, outcome, p;
        @p bra JOIN;
        mov.u64 now, %globaltimer;
        setp.lt.u64 p, now, deadline;
        @p bra SPIN;
        mov.b32 outcome, {Outcome.TIMED_OUT:d};
        bra JOIN;
    READY:
        {when_ready}
    JOIN:
        setp.ne.s32 failed, outcome, {Outcome.PASSED:d};
        barrier.red.or.pred p, {{group}}, 128, failed;
        @!p bra PASSED;
        {on_failure}
        mad.lo.s32 rest, outcome, {status.SHAPE[1]}, {{column}};
        mad.wide.u32 entry, rest, 4, {{status}};
        @failed st.relaxed.sys.global.s32 [entry], 1;
        barrier.sync {{group}}, 128;
        st.release.sys.global.s32 [{{status}}+{4 * status.FAILED}], 1;
        mov.u32 rest, %ntid.x;
        mov.u32 seen, %cluster_nctarank;
        mul.lo.s32 rest, rest, seen;
        setp.eq.s32 p, rest, 128;
        @p exit;
        fence.sc.sys;
        trap;
    PASSED:
    """


def _group() -> Value:
    """The hardware barrier of this warpgroup, as Mosaic numbers them."""
    return arith.addi(utils.warpgroup_idx(sync=False), emit.i32(1))


def _is_first_lane() -> Value:
    return arith.cmpi(arith.CmpIPredicate.eq, emit.lane(), emit.i32(0))
