"""The conformance suite on the default backend across hosts."""

from unittest import mock

import jtcoll
from jtcoll import testing
from jtcoll._engines import leaders, socket_link, two_level
from tests.conformance import suite
from tests.hosts.host_case import HostsTestCase

_AREA_BYTES = 96 * 1024
_SMALL_BYTES = 1024


class AcrossHosts(suite.Conformance):
    in_rank_order = False
    random_cases = 15
    boundary_bytes = (_SMALL_BYTES, _AREA_BYTES // 3, _AREA_BYTES)
    group = None

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.enterClassContext(mock.patch.object(two_level, "AREA_BYTES", _AREA_BYTES))
        cls.enterClassContext(mock.patch.object(leaders, "SMALL_BYTES", _SMALL_BYTES))
        cls.enterClassContext(mock.patch.object(socket_link, "_MOST_PIECES", 2))
        cls.group = jtcoll.world().split(0)
        cls.addClassCleanup(cls.group.close)

    def assertResult(self, actual, collective, inputs, **arguments):
        super().assertResult(actual, collective, inputs, **arguments)
        if collective == "all_reduce" and actual.is_floating_point() and actual.numel() > 30:
            self.assertSameBits(
                actual, self.call("broadcast", actual), "The ranks' results differ."
            )


class TwoHostsTest(AcrossHosts, HostsTestCase):
    places = (0, 1, 1, 0)


class UnequalHostsTest(AcrossHosts, HostsTestCase):
    places = (0, 1, 0, 0, 2)


if __name__ == "__main__":
    testing.main()
