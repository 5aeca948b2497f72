"""Timing collectives, for `jtcoll bench` and for benchmarks/."""
