"""jtcoll's own share of the host's time in a call on a GPU, measured with no GPU.

python -m benchmarks.gpu_host

Tensors are on the CPU. The NCCL engine and torch.distributed both call Torch's fake backend, which
does no communication. Kernels are traced for a GPU. Each call that jtcoll would make to the CUDA
driver or to JAX's plugin goes, through ctypes as ever, to a C function that returns at once.
"""

import contextlib
import ctypes
import functools
import time
import types
from unittest import mock

import jax
import jax.numpy as jnp
import jaxlib._jax
import numpy as np
import torch
import torch.distributed as dist
from jax.experimental.pallas import mosaic_gpu as plgpu
from torch.testing._internal.distributed import fake_pg

import jtcoll
from jtcoll import mosaic
from jtcoll._compat import dlpack, mosaic_plugin, mosaic_torch
from jtcoll._control import cuda_memory
from jtcoll._engines import mosaic as mosaic_engine
from jtcoll._engines import nccl, registry
from jtcoll._interop import cuda, local
from jtcoll._ops.programs import callbacks, lowering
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


def in_jit():
    """The route for NCCL, by XLA's callbacks on CPU buffers."""
    fake = dist.group.WORLD._get_backend(CPU)
    run_on_gpu, context = callbacks.run_on_gpu, types.SimpleNamespace(stream=0)

    def with_a_stream(action, key, count, _, *buffers):
        run_on_gpu(action, key, count, context, *buffers)

    with (
        mock.patch.multiple(lowering, _is_on_gpu=bool, _only_queues=lambda *_: True),
        mock.patch.multiple(callbacks, run_on_gpu=with_a_stream, _torch_stream=max),
        mock.patch.multiple(torch.cuda, current_device=int, stream=contextlib.nullcontext),
        group_with(lambda *parts: nccl.StreamOrderedEngine(*parts, fake, CPU)) as group,
    ):
        x = jnp.ones(128)
        steps = {
            "with an all_reduce": jax.jit(lambda x: jtcoll.all_reduce(x + 1, group=group)),
            "without": jax.jit(lambda x: x + 1),
        }
        compare("A jitted function", {name: functools.partial(f, x) for name, f in steps.items()})


def by_nccl_on_eight_ranks():
    """The engine calls as rank 0 of eight, where NCCL's own float sum is not exact."""
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=8, store=fake_pg.FakeStore())

    def create_engine(channel, messages):
        with mock.patch.multiple(channel, size=8, exchange=lambda *_: [False]):
            fake = dist.group.WORLD._get_backend(CPU)
            return nccl.StreamOrderedEngine(channel, messages, fake, CPU)

    x = torch.zeros(128)
    with group_with(create_engine) as group:
        compare(
            "all_reduce by NCCL on eight ranks",
            {
                "exact": lambda: jtcoll.all_reduce(x, out=x, group=group),
                "exact=False": lambda: jtcoll.all_reduce(x, out=x, group=group, exact=False),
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


class IdleStream:
    cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    def wait_stream(self, _):
        pass

    def record_event(self):
        return types.SimpleNamespace(query=lambda: True)


def sharing():
    """CPU memory takes the routes of CUDA's, with Torch's own Python around streams that idle.

    JAX's from_dlpack takes its CPU route, which leaves out the streams.
    """
    tensor, array, device = torch.ones(128), jnp.ones(128), jax.devices("cpu")[0]
    gpu = mock.Mock(spec=[], local_hardware_id=0, get_stream_for_external_ready_events=int)
    to_array, to_capsule = dlpack._capsule_to_array, jaxlib._jax.buffer_to_dlpack_managed_tensor
    by_cuda = types.SimpleNamespace(
        array_view=lambda tensor, _: cuda.array_view(tensor, cuda.jax_device(0)),
        tensor_view=lambda array: cuda.tensor_view(array, gpu),
        hold_memory=lambda *_: None,
    )

    def export(array, stream):
        return to_capsule(array, None)

    patches = [
        (local, {"dlpack": by_cuda, "cpu": types.SimpleNamespace(is_read_only=callable)}),
        (jax, {"local_devices": lambda *_, **__: [gpu]}),
        (jaxlib._jax, {"buffer_to_dlpack_managed_tensor": export}),
        (type(array), {"__dlpack_device__": lambda _: (2, 0)}),  # 2 is CUDA.
        (dlpack, {"_array_to_capsule": export}),
        (dlpack, {"_capsule_to_array": lambda capsule, *_: to_array(capsule, device, None, False)}),
        (cuda, {"_record_jax_event": lambda _, real=cuda._record_jax_event: real(device)}),
        (torch.cuda, {"Stream": IdleStream, "ExternalStream": IdleStream, "_initialized": True}),
        (torch.cuda, {"_exchange_device": int, "_maybe_exchange_device": int}),
        (torch.cuda, {"_is_compiled": lambda: True}),
        (torch._C, {"_cuda_getDevice": int, "_cuda_getCurrentStream": lambda _: (0, 0, 1)}),
        (torch._C, {"_cuda_getDeviceCount": lambda: 1}),
    ]
    with contextlib.ExitStack() as stack:
        for target, values in patches:
            stack.enter_context(mock.patch.multiple(target, create=True, **values))
        for name, theirs, x in (
            ("to_torch", torch.from_dlpack, array),
            ("to_jax", jax.dlpack.from_dlpack, tensor),
        ):
            calls = {"jtcoll": getattr(jtcoll, name), "from_dlpack": theirs}
            compare(name, {who: functools.partial(call, x) for who, call in calls.items()})
        time.sleep(0.1)  # The thread that releases shared memory needs the stand-ins too.


if __name__ == "__main__":
    by_nccl()
    in_jit()
    by_nccl_on_eight_ranks()
    with idle_launches():
        by_mosaic()
        by_torch_kernel()
    sharing()
