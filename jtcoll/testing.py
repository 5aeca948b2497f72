"""Tests that run on several ranks, under absltest, unittest or pytest."""

from absl.testing.absltest import main

from jtcoll._testing.case import MultiProcessTestCase, requires_devices

__all__ = ["MultiProcessTestCase", "main", "requires_devices"]
