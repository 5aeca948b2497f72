"""One GPU: measures and reports speed. Only a wrong result fails."""

import functools
import time

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtcoll import mosaic, testing
from tests.gpu import hardware
from tests.mosaic.kernel_cases import CASES


def add_one(x, out):
    out[...] = x[...] + 1


def seconds_per_call(function, calls):
    """The best of five runs, including the wait for the last call."""
    best = float("inf")
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best / calls


@hardware.needs_hopper()
class SpeedTest(testing.MultiProcessTestCase):
    world_size = 1
    timeout = hardware.TEST_SECONDS

    def test_launch_overhead_beside_that_of_jax(self):
        kernel = plgpu.kernel(add_one, out_type=jax.ShapeDtypeStruct((128,), jnp.float32))
        launchers = {"torch_kernel": mosaic.torch_kernel(kernel), "Torch's x + 1": lambda x: x + 1}
        figures = []
        if jax.__version_info__ < (0, 11):
            figures.append("plgpu.as_torch_kernel not run (it crashes before jax 0.11)")
        else:
            launchers["plgpu.as_torch_kernel"] = plgpu.as_torch_kernel(kernel)
        x = torch.ones(128, device="cuda")
        for name, launch in launchers.items():
            self.assertEqual(launch(x).unique().tolist(), [2], name)
            figures.append(
                f"{name} {seconds_per_call(functools.partial(launch, x), 500) * 1e6:.1f} µs"
            )
        self.record_property(f"launch on {torch.cuda.get_device_name()}", ", ".join(figures))

    def test_bandwidth_beside_a_copy(self):
        """Both ranks share the GPU's memory, so this says nothing of NVLink."""
        ranks, count = hardware.TwoStreams(), 2**24
        source, target = torch.empty(2, 2 * count, device="cuda")
        copy = source.nbytes / seconds_per_call(lambda: target.copy_(source), 20)
        for name, case in CASES.items():
            xs = [x.cuda() for x in case.inputs(2, count, torch.float32, seed=0)]
            expected = [case.expected(xs, rank) for rank in range(2)]
            outs = [torch.empty_like(each) for each in expected]
            for team in ranks.teams:
                case.load(team, torch.float32)

            def launch(rank, team, case=case, xs=xs, outs=outs):
                case.run(team, xs[rank], outs[rank])

            seconds = min(ranks.each(launch, times=20) for _ in range(3))
            self.assertTrue(all(map(torch.equal, outs, expected)), name)
            rate = sum(out.nbytes for out in outs) / seconds
            self.record_property(
                f"{name}, two ranks on one {torch.cuda.get_device_name()}",
                f"{rate / 1e9:.0f} GB/s of output, {rate / copy:.2f} of a device-to-device copy's "
                f"{copy / 1e9:.0f} GB/s",
            )


if __name__ == "__main__":
    testing.main()
