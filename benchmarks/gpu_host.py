"""jtcoll's own share of the host's time in a call on a GPU, measured with no GPU.

python -m benchmarks.gpu_host

Tensors are on the CPU. The NCCL engine and torch.distributed both call Torch's fake backend, which
does no communication. Kernels are traced for a GPU. Each call that jtcoll would make to the CUDA
driver or to JAX's plugin goes, through ctypes as ever, to a C function that returns at once.
"""

import contextlib
import ctypes
import time
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.distributed as dist
from jax.experimental.pallas import mosaic_gpu as plgpu
from torch.testing._internal.distributed import fake_pg

import jtcoll
from jtcoll import mosaic
from jtcoll._compat import mosaic_plugin, mosaic_torch
from jtcoll._control import cuda_memory
from jtcoll._engines import mosaic as mosaic_engine
from jtcoll._engines import nccl, registry
from jtcoll.mosaic import _kernel, _tracing
from jtcoll.mosaic._cuda import driver, launcher, status

ROUNDS, CALLS = 200, 100
CPU = torch.device("cpu")


def compare(title, calls):
    """Prints each call's best round, since noise only adds time."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / CALLS * 1e6)
    print(f"{title}:", ", ".join(f"{name} {us:.1f} µs" for name, us in best.items()))


@contextlib.contextmanager
def group_with(create_engine):
    """A group of one process, whose engine is `create_engine(channel, messages)`."""
    with mock.patch.object(registry, "create_engine", lambda _, *rest: create_engine(*rest[:2])):
        group = jtcoll.Group._join(dist.HashStore(), 0, 1, backend="gloo", timeout=60)
    with contextlib.closing(group):
        yield group


def by_nccl():
    dist.init_process_group("fake", rank=0, world_size=1, store=fake_pg.FakeStore())
    fake = dist.group.WORLD._get_backend(CPU)
    x, out = torch.ones(2, 128)
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    with group_with(lambda *parts: nccl.StreamOrderedEngine(*parts, fake, CPU)) as group:
        compare(
            "all_reduce by NCCL",
            {
                "jtcoll": lambda: jtcoll.all_reduce(x, out=x, group=group),
                "Torch": lambda: dist.all_reduce(x),
            },
        )
        compare(
            "all_gather by NCCL",
            {
                "jtcoll": lambda: jtcoll.all_gather(x, out=out, group=group),
                "Torch": lambda: all_gather(out, x),
            },
        )
        array = jnp.ones(128)

        def by_parts():
            return jtcoll.to_jax(jtcoll.all_reduce(jtcoll.to_torch(array), group=group))

        compare(
            "all_reduce of a JAX array",
            {
                "jtcoll": lambda: jtcoll.all_reduce(array, group=group),
                "to_torch, all_reduce and to_jax": by_parts,
            },
        )


class IdleGpu(driver.Gpu):
    index, capability, multiprocessors = 0, (9, 0), 132

    def __init__(self):
        self._context = ctypes.c_void_p()
        self._push = self._pop = ctypes.CDLL(None).abs  # It returns 0 for a null context.

    def _call(self, *_):
        pass

    def destroy_event(self, _):
        pass

    def pinned_zeros(self, shape):
        return np.zeros(shape, np.int32)


@contextlib.contextmanager
def idle_launches():
    host = ctypes.cast(ctypes.CDLL(None).abs, ctypes.c_void_p).value
    plugin = types.SimpleNamespace(
        compile=lambda *_: mosaic_plugin._launch_by_function([None, host], 0)
    )
    allocator = launcher._allocator
    with (
        mock.patch.object(driver, "gpu", return_value=IdleGpu()),
        mock.patch.object(mosaic_plugin, "plugin", return_value=plugin),
        mock.patch.object(mosaic_torch, "current_stream", lambda _: int(torch.is_grad_enabled())),
        mock.patch.object(launcher, "_allocator", lambda *each: allocator(*each[:-1], CPU)),
    ):
        yield


def by_mosaic():
    """The engine launches as rank 0 of two."""

    def allocate(_, nbytes, device):
        room = torch.empty(nbytes + 256, dtype=torch.uint8)
        return [room[-room.data_ptr() % 256 :][:nbytes]] * 2

    plan = mosaic_engine._team.make_plan(0, 2, multiprocessors=132, timeout=60)
    x = torch.ones(128)
    with (
        mock.patch.object(cuda_memory, "allocate", allocate),
        mock.patch.object(mosaic_engine, "_plan", return_value=plan),
        group_with(lambda *parts: mosaic_engine._OnGpu(*parts, CPU)) as group,
    ):
        compare(
            "all_reduce by Mosaic",
            {
                "in place": lambda: jtcoll.all_reduce(x, out=x, group=group),
                "with a new result": lambda: jtcoll.all_reduce(x, group=group),
                "x + 1": lambda: x + 1,
            },
        )


def by_torch_kernel():
    def add_one(x, out):
        out[...] = x[...] + 1

    place = _kernel._Place(CPU, _tracing.Target(), status.Status(driver.gpu(0)), None)
    with mock.patch.object(_kernel.Kernel, "_place", return_value=place):
        x, out_type = torch.ones(128), jax.ShapeDtypeStruct((128,), jnp.float32)
        kernel = mosaic.torch_kernel(plgpu.kernel(add_one, out_type=out_type))
        compare("A launch", {"torch_kernel": lambda: kernel(x), "x + 1": lambda: x + 1})


if __name__ == "__main__":
    by_nccl()
    with idle_launches():
        by_mosaic()
        by_torch_kernel()
