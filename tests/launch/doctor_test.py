import contextlib
import io
from unittest import mock

import jax
import torch
from absl.testing import absltest

import jtcoll
from jtcoll import _cli
from jtcoll._cli import doctor, self_test
from jtcoll._engines import registry


def with_a_wrong_sum_on_rank_1(rank):
    right = torch.distributed.all_reduce
    with mock.patch("torch.distributed.all_reduce", lambda x: (right(x), x.add_(rank))):
        return self_test.run(rank)


class DoctorTest(absltest.TestCase):
    def doctor(self, status):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            actual = _cli.main(["doctor"])
        self.assertEqual(actual, status, output.getvalue())
        return output.getvalue()

    def test_a_sound_installation(self):
        report = self.doctor(0)
        self.assertRegex(report, rf"jax +{jax.__version__}\n")
        for name in registry.BACKENDS:
            is_missing = name not in jtcoll.available_backends()
            self.assertRegex(report, rf"\n  {name} +{'no: .+' if is_missing else '(yes|interp)'}")
        self.assertRegex(report, "direct DLPack calls +yes")
        self.assertRegex(report, "collectives in jit +ok")
        self.assertRegex(report, "backend xla +ok")
        self.assertEndsWith(report, "No problems found.\n")

    def test_faults_are_shown_and_do_not_stop_the_report(self):
        with (
            mock.patch.object(doctor, "_fast_paths", side_effect=ImportError("no native module")),
            mock.patch.object(self_test, "run", with_a_wrong_sum_on_rank_1),
        ):
            report = self.doctor(1)
        self.assertIn("FAILED: ImportError: no native module", report)
        self.assertRegex(report, "torch.distributed +FAILED: on rank 1, .*Got 4.0, not 3")
        self.assertRegex(report, "remote memory +ok")
        self.assertEndsWith(report, "Failed checks: 2.\n")


if __name__ == "__main__":
    absltest.main()
