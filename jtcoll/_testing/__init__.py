"""The parts of `jtcoll.testing`."""
