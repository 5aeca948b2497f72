"""The demo, `jtcoll --version` and `jtcoll bench`."""

import contextlib
import io
import json
import pathlib
import subprocess
import sys
import tempfile
import tomllib
from unittest import mock

import torch
from absl.testing import absltest

import jtcoll
from jtcoll import _cli, testing
from jtcoll._cli import bench_cases
from jtcoll._core import kernel_rules

FUSED = ["all_gather_matmul", "matmul_reduce_scatter", "all_reduce_rms_norm"]

ROOT = pathlib.Path(__file__).resolve().parents[2]
COLLECTIVES = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "permute"]


class CommandsTest(absltest.TestCase):
    def test_version_is_the_projects(self):
        version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        self.assertEqual(jtcoll.__version__, version)
        command = [sys.executable, "-m", "jtcoll", "--version"]
        output = subprocess.check_output(command, text=True, timeout=60)
        self.assertEqual(output, f"jtcoll {version}\n")

    def test_demo(self):
        command = [sys.executable, "-m", "jtcoll", "run", "-n", "2", ROOT / "examples/hello.py"]
        output = subprocess.check_output(command, text=True, timeout=300).splitlines()
        self.assertContainsSubset(
            [
                "[rank1]: JAX process 1 is Torch rank 1",
                "[rank1]: shared with no copy: True",
                "[rank1]: all_reduce on Torch: [3.0, 3.0, 3.0, 3.0]",
                "[rank1]: all_gather in jit: [1.0, 1.0, 2.0, 2.0]",
                "[rank0]: received through the semaphore: [2.0, 2.0, 2.0, 2.0]",
            ],
            output,
        )

    def test_bench_reports_checked_results(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "results.json"
        options = f"-n 3 --symmetric --dtype bfloat16 --sizes 6 12K --seconds 0.001 --json {path}"
        with contextlib.redirect_stdout(io.StringIO()) as table:
            status = _cli.main(["bench", *options.split(), "--collective", *COLLECTIVES, "barrier"])
        self.assertEqual(status, 0)
        self.assertEqual(table.getvalue().count("right"), 13)
        report = json.loads(path.read_text())
        self.assertEqual((report["version"], report["ranks"]), (1, 3))
        row = report["results"][1]
        self.assertEqual((row["collective"], row["bytes"]), ("all_reduce", 12 * 1024))
        self.assertAlmostEqual(row["bus_bytes_per_second"] * row["seconds"], 16 * 1024)

    def test_bench_tunes(self):
        options = "--tune --symmetric --collective all_gather --sizes 8 4K --seconds 0.001"
        with contextlib.redirect_stdout(io.StringIO()) as table:
            self.assertEqual(_cli.main(["bench", *options.split()]), 0)
        *rows, last = table.getvalue().splitlines()
        kernels = ["all_gather_packets", "all_gather", "all_gather_in_place"]
        self.assertEqual([row.split()[0] for row in rows[3:]], kernels * 2)
        rules = kernel_rules.parse(last.removeprefix("export JTCOLL_MOSAIC_KERNELS="), kernels)
        self.assertEqual((rules[-1].ranks, rules[-1].most_bytes), (2, 2048))

    def tune_fused(self, *options):
        arguments = ["bench", "--tune", "--seconds", "0.001", *options, "--collective", *FUSED]
        with contextlib.redirect_stdout(io.StringIO()) as table:
            self.assertEqual(_cli.main(arguments), 0)
        return table.getvalue().splitlines()[3:]

    def test_bench_tunes_the_fused_calls_at_the_sizes_that_their_kernels_fit(self):
        *rows, last = self.tune_fused("--width", "128", "--sizes", "8", "32K")
        self.assertEqual([row[:25].strip() for row in rows[::2]], FUSED)
        self.assertEqual({row[:25].strip() for row in rows[1::2]}, {"separate calls"})
        self.assertEqual({row[25:36].strip() for row in rows}, {"32 KiB"})
        times = [float(row.split()[-1]) for row in rows]
        faster = [name for i, name in enumerate(FUSED) if times[2 * i] < times[2 * i + 1]]
        rules = kernel_rules.parse(last.removeprefix("export JTCOLL_MOSAIC_KERNELS="), FUSED)
        self.assertEqual(rules, [kernel_rules.Rule(name, 2, 0, 32 << 10) for name in faster])

    def test_bench_never_times_the_separate_calls_as_a_kernel(self):
        *rows, last = self.tune_fused("--width", "8200", "--sizes", "40K")
        self.assertEqual([row.partition(" has no kernel for")[0] for row in rows], FUSED)
        self.assertEqual(last, "export JTCOLL_MOSAIC_KERNELS=")

    def test_bench_refuses_bad_arguments(self):
        for options, message in (
            ("-n 0", "at least 1"),
            ("--backend tcp", "Backend should be one of"),
            ("--tune -n 1", "takes 2 to 8 ranks"),
            ("--tune --backend gloo", "Leave out --backend"),
            ("--tune --collective permute", "Only these have kernels"),
            ("--collective all_gather_matmul", "Add --tune"),
            ("--json /no/such/folder/results.json", "Cannot write"),
        ):
            with contextlib.redirect_stderr(io.StringIO()) as errors:
                self.assertEqual(_cli.main(["bench", *options.split()]), 2)
            self.assertIn(message, errors.getvalue())


class BenchCheckTest(testing.MultiProcessTestCase):
    world_size = 2

    def test_notices_a_call_that_does_nothing(self):
        for collective in set(COLLECTIVES) - {"broadcast"}:
            case = bench_cases.Case(collective, 64, torch.float32, "cpu", symmetric=False)
            with mock.patch.object(case, "call"):
                self.assertFalse(case.is_right(), collective)


if __name__ == "__main__":
    testing.main()
