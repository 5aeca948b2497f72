"""The fault suite on gloo, within a host."""

from absl.testing import absltest

from tests.faults import suite


class GlooFaultsTest(suite.Faults, absltest.TestCase):
    backend = "gloo"


if __name__ == "__main__":
    absltest.main()
