"""The Mosaic kernels, interpreted on CPU tensors."""

from jtcoll import testing
from jtcoll._engines import mosaic_calls
from jtcoll_kernels.mosaic.support import tiles
from tests.conformance import suite


class Mosaic(suite.Conformance):
    backend = "mosaic"
    random_cases = 15
    # A tile, and the switch to two shots, which is more than one round for three ranks.
    boundary_bytes = (tiles.TILE_BYTES, mosaic_calls.ONE_SHOT_BYTES)

    def supports(self, dtype, op=None):
        if op is None:
            return True
        if dtype.is_complex:
            return op != "prod"
        return not (dtype.is_floating_point and dtype.itemsize == 1)


class OneRankTest(Mosaic, testing.MultiProcessTestCase):
    world_size = 1


class ThreeRanksTest(Mosaic, testing.MultiProcessTestCase):
    world_size = 3


if __name__ == "__main__":
    testing.main()
