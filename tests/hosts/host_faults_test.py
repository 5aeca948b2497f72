"""Faults across hosts."""

from absl.testing import absltest

from tests.faults import suite
from tests.hosts.host_jobs import HostJob


class HostFaults(suite.Faults):
    places = None

    def start(self, function, size, *args, **options):
        return HostJob(self, function, self.places[:size], *args, backend=self.backend, **options)


class TwoLevelFaultsTest(HostFaults, absltest.TestCase):
    places = (0, 1, 0)


class FlatGlooFaultsTest(HostFaults, absltest.TestCase):
    backend = "gloo"
    places = (0, 1, 1)


if __name__ == "__main__":
    absltest.main()
