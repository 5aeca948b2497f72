"""Two GPUs, with a rank on each."""

import json
import subprocess
import sys
import tempfile

import jax
import torch
from absl.testing import absltest
from jax.experimental.mosaic import gpu as mgpu

import jtcoll
from jtcoll import mosaic, testing
from tests.gpu import collectives_on_gpus, hardware
from tests.mosaic import low_level_kernels


@hardware.needs_hopper(2)
class MosaicTest(
    collectives_on_gpus.Collectives, collectives_on_gpus.RemoteMemory, testing.MultiProcessTestCase
):
    world_size = 2
    backend = "mosaic"

    def own_id(self):
        return self.device.index


@testing.requires_devices(2, "cuda")
class NcclByDefaultTest(collectives_on_gpus.Collectives, testing.MultiProcessTestCase):
    pass


@hardware.needs_hopper(2)
class LowLevelTest(testing.MultiProcessTestCase):
    world_size = 2
    timeout = hardware.TEST_SECONDS

    @classmethod
    def setUpClass(cls):
        mosaic.init_nvshmem()
        cls.counter = jtcoll.symmetric_empty(1, torch.int32, device="cuda")

    def launchers(self, kernel):
        yield mosaic.torch_kernel(kernel(mgpu.as_gpu_kernel), device="cuda")
        if jax.__version_info__ >= (0, 11):  # JAX's own launcher crashes before that.
            yield kernel(mgpu.as_torch_gpu_kernel)

    def test_device_ids_gather(self):
        for launch in self.launchers(low_level_kernels.device_id):
            self.assertEqual(jtcoll.all_gather(launch()).tolist(), [0, 1])

    def test_remote_semaphore(self):
        for launch in self.launchers(low_level_kernels.remote_semaphore):
            self.counter.zero_()
            torch.cuda.synchronize()
            jtcoll.barrier()
            launch(self.counter)
            self.assertEqual(jtcoll.all_gather(self.counter).tolist(), [9, 9])


@hardware.needs_hopper(2)
class BenchTest(absltest.TestCase):
    def bench(self, backend):
        with tempfile.TemporaryDirectory() as folder:
            options = f"-n 2 --device cuda --backend {backend} --sizes 1K 256K 4M 64M --json"
            command = [sys.executable, "-m", "jtcoll", "bench", *options.split(), f"{folder}/out"]
            subprocess.run(command, check=True, timeout=hardware.TEST_SECONDS)
            with open(f"{folder}/out") as report:
                return json.load(report)["results"]

    def test_mosaic_and_nccl_are_right(self):
        for backend in ("mosaic", "nccl"):
            self.assertEqual([row["right"] for row in self.bench(backend)], [True] * 4, backend)

    def test_tuning_finds_every_kernel_right(self):
        options = "-n 2 --device cuda --tune --symmetric --collective all_reduce --sizes 1K 4M"
        command = [sys.executable, "-m", "jtcoll", "bench", *options.split()]
        output = subprocess.check_output(command, text=True, timeout=hardware.TEST_SECONDS)
        self.assertIn("export JTCOLL_MOSAIC_KERNELS=all_reduce_", output)

    def test_tuning_finds_the_fused_kernels_right(self):
        names = ["all_gather_matmul", "matmul_reduce_scatter", "all_reduce_rms_norm"]
        options = "-n 2 --device cuda --tune --sizes 4M --collective"
        command = [sys.executable, "-m", "jtcoll", "bench", *options.split(), *names]
        output = subprocess.check_output(command, text=True, timeout=hardware.TEST_SECONDS)
        self.assertEqual(output.count("separate calls"), len(names), output)


if __name__ == "__main__":
    testing.main()
