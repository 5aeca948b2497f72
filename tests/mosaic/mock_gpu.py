"""Runs tests against JAX's real CUDA plugin and a mock driver, so that they need no GPU.

The mock must be the first libcuda that a process loads, so the tests run in a worker process.
They skip if the plugin is missing, unless JTCOLL_TEST_REQUIRE_PLUGIN=1 makes that a failure.
"""

import atexit
import concurrent.futures
import contextlib
import ctypes
import functools
import multiprocessing
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import threading
import types
from typing import NamedTuple
from unittest import mock

import torch
from absl.testing import parameterized

from jtcoll._compat import cuda_graphs, mosaic_plugin, mosaic_torch
from jtcoll._core.native import cpu
from tests.mosaic import ptx_simulator

DEVICE = torch.device("cuda", 0)
_TIMEOUT_SECONDS = 120
_TENSOR_MAP_BYTES = 128
_ALLOCATORS = ("empty", "empty_strided", "zeros")
_address = torch.Tensor.data_ptr

driver = None  # The Driver, in the worker.


class TestCase(parameterized.TestCase):
    """Runs each test in the worker, with Torch's CUDA calls pretended."""

    def run(self, result=None):
        if driver is None:
            setattr(self, self._testMethodName, self._run_in_worker)
        return super().run(result)

    def _run_in_worker(self):
        if reason := _whats_missing():
            required = os.environ.get("JTCOLL_TEST_REQUIRE_PLUGIN") == "1"
            (self.fail if required else self.skipTest)(reason)
        future = _worker().submit(_run_test, type(self), self._testMethodName)
        try:
            future.result(_TIMEOUT_SECONDS)
        except (TimeoutError, concurrent.futures.BrokenExecutor):
            _stop_worker()
            raise


def _whats_missing():
    if mosaic_plugin.installed() is None:
        return "Compiling for a GPU needs the packages jax-cuda13-plugin and nvidia-cuda-nvcc."
    return None if shutil.which("cc") else "The mock driver needs a C compiler."


@functools.cache
def _worker():
    folder = pathlib.Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    source = pathlib.Path(__file__).with_name("mock_libcuda.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname=libcuda.so.1"]
    subprocess.run(["cc", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    environment = {"JAX_PLATFORMS": "cpu", "LD_PRELOAD": str(folder / "libcuda.so.1")}
    with mock.patch.dict(os.environ, environment):
        context = multiprocessing.get_context("spawn")
        worker = concurrent.futures.ProcessPoolExecutor(1, context, _start, (folder,))
        worker.pid = worker.submit(os.getpid).result(_TIMEOUT_SECONDS)
    atexit.register(worker.shutdown)
    return worker


def _stop_worker():
    with contextlib.suppress(ProcessLookupError):
        os.kill(_worker().pid, 9)
    _worker.cache_clear()


def _start(folder):
    global driver
    del os.environ["LD_PRELOAD"]
    driver = Driver(folder)


def _run_test(cls, name):
    driver.reset()
    try:
        with _pretending():
            cls(name).debug()
    finally:  # A kernel's own error explains any other.
        driver.check()


class Module(NamedTuple):
    ptx: str
    ptxas_log: str


class Launch(NamedTuple):
    module: Module
    stream: int
    grid: tuple
    block: tuple
    parameters: list
    tensor_maps: list  # The address in each TMA descriptor.


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_size_t),
    )


class Driver:
    """The Python half of mock_libcuda.c.

    Attributes:
        modules: Every module that has been loaded.
        launches: This test's launches.
        events: This test's uses of events, as ("record" or "wait", event, stream, external).
        captures: The id of the graph capture that each stream is in, for those that are in one.
        simulate: Whether a launch runs its PTX, there and then.
        can_load: Whether loading a module succeeds.
    """

    def __init__(self, folder):
        self._library = ctypes.CDLL("libcuda.so.1")
        self._dumps = folder / "dumps"
        self._dumps.mkdir()
        os.environ["MOSAIC_GPU_DUMP_TO"] = str(self._dumps)
        self.modules, self._pinned, self._hooks = [], [], []
        word, pointer = ctypes.c_size_t, ctypes.POINTER
        self._hook("on_load", self._load, word)
        self._hook("on_launch", self._launch, None, word, pointer(_LaunchConfig), pointer(word))
        self._hook("on_query", lambda stream: 0, ctypes.c_int, word)
        self._hook("on_allocate", self._allocate, word, word)
        self._hook("on_capture", lambda stream: self.captures.get(stream, 0), word, word)
        self._hook("on_event", self._event, None, ctypes.c_int, word, word, ctypes.c_uint)
        self.reset()

    def reset(self):
        self.launches, self._errors = [], []
        self.simulate, self.can_load = False, True
        self.events, self.captures = [], {}
        self.set_multicast(False)
        self.set_peer_atomics(False)
        self.memory = ptx_simulator.Memory()
        for buffer in self._pinned:
            self.memory.allow(ctypes.addressof(buffer), len(buffer))

    def check(self):
        """Raises what a simulated kernel raised, which could not cross the C code above it."""
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    @property
    def synchronizations(self):
        return ctypes.c_int.in_dll(self._library, "synchronizations").value

    def set_multicast(self, supported):
        ctypes.c_int.in_dll(self._library, "has_multicast").value = supported

    def set_peer_atomics(self, supported):
        ctypes.c_int.in_dll(self._library, "has_peer_atomics").value = supported

    def _event(self, record, event, stream, flags):
        self.events.append(("record" if record else "wait", event, stream, bool(flags)))

    def _hook(self, name, function, *signature):
        self._hooks.append(ctypes.CFUNCTYPE(*signature)(function))
        address = ctypes.cast(self._hooks[-1], ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self._library, name).value = address

    def _allocate(self, nbytes):
        self._pinned.append(ctypes.create_string_buffer(b"\xff" * nbytes, nbytes))
        self.memory.allow(ctypes.addressof(self._pinned[-1]), nbytes)
        return ctypes.addressof(self._pinned[-1])

    def take_compiled(self):
        """Returns the module that was compiled last, whether or not it has been loaded."""
        dumps = sorted(self._dumps.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        newest = {path.suffix: path for path in dumps}
        module = Module(newest[".ptx"].read_text(), newest[".ptxas"].read_text())
        for path in dumps:
            path.unlink()
        return module

    def _load(self):
        self.modules.append(self.take_compiled())
        return len(self.modules) * self.can_load

    def _launch(self, handle, config, addresses):
        module, config = self.modules[handle - 1], config.contents
        pattern = r"^\s*\.param .*_param_\d+(?:\[(\d+)\])?"
        sizes = re.findall(pattern, module.ptx.split(".entry")[1], re.M)
        read = ctypes.c_size_t.from_address
        parameters = [read(addresses[i]).value for i in range(len(sizes))]
        tensor_maps = [
            read(addresses[i] + offset).value
            for i, size in enumerate(sizes)
            for offset in range(0, int(size or 0), _TENSOR_MAP_BYTES)
        ]
        grid, block = tuple(config.grid), tuple(config.block)
        self.launches.append(Launch(module, config.stream, grid, block, parameters, tensor_maps))
        if self.simulate:
            try:
                _program(module.ptx).run(grid[0], block[0], parameters, self.memory)
            except Exception as error:
                self._errors.append(error)


_program = functools.cache(ptx_simulator.Program)


def cuda(tensor):
    """Returns a copy in host memory that says it is on DEVICE, aligned as CUDA allocations are."""
    room = torch.empty(tensor.nbytes + 512, dtype=torch.uint8)
    room = torch.from_numpy(room.numpy()[-_address(room) % 512 :])
    room.untyped_storage().on_mock_gpu = True
    return room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _is_cuda(tensor):
    return hasattr(tensor.untyped_storage(), "on_mock_gpu")


def _data_ptr(tensor):
    """A kernel may touch only the tensors whose addresses have been taken."""
    address = _address(tensor)
    if tensor.is_contiguous():
        driver.memory.allow(address, tensor.nbytes)
    return address


_current = threading.local()


@contextlib.contextmanager
def stream(handle):
    """Makes a stream current on this thread."""
    with mock.patch.object(_current, "stream", handle, create=True):
        yield


@contextlib.contextmanager
def _pretending():
    def current_stream(_):
        return getattr(_current, "stream", 0)

    def stream_object(device):
        return types.SimpleNamespace(
            cuda_stream=current_stream(device), synchronize=lambda: None, query=lambda: True
        )

    def is_capturing():
        return current_stream(DEVICE) in driver.captures

    def allocator(real):
        def allocate(*args, device=None, **kwargs):
            tensor = real(*args, **kwargs)
            return cuda(tensor) if device == DEVICE else tensor

        return allocate

    def arguments_key(arguments, *rules, real=cpu.arguments_key):
        """To C++, every tensor here is on the CPU."""
        key = real(arguments, *rules)
        return key and key + bytes(_is_cuda(each) for each in arguments if torch.is_tensor(each))

    with (
        mock.patch.object(mosaic_torch, "current_stream", current_stream),
        mock.patch.object(cuda_graphs, "is_capturing", is_capturing),
        mock.patch.multiple(
            torch, **{name: allocator(getattr(torch, name)) for name in _ALLOCATORS}
        ),
        mock.patch.object(cpu, "arguments_key", arguments_key),
        mock.patch.multiple(
            torch.Tensor,
            device=property(lambda self: DEVICE if _is_cuda(self) else torch.device("cpu")),
            is_cuda=property(_is_cuda),
            is_cpu=property(lambda self: not _is_cuda(self)),
            data_ptr=_data_ptr,
        ),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: 0,
            current_stream=stream_object,
            is_current_stream_capturing=is_capturing,
            device=contextlib.nullcontext,
            device_count=lambda: 2,
            get_device_properties=lambda device: types.SimpleNamespace(uuid=f"GPU-{device.index}"),
        ),
    ):
        yield


def on_threads(count, function):
    """Returns `function(rank)` for each rank, run at once."""
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(function, rank) for rank in range(count)]
        concurrent.futures.wait(futures)
    driver.check()
    return [future.result() for future in futures]
