"""Suites for harness_test.py to run. Many of their tests are meant to fail."""

import os
import signal
import time
import unittest

import jax
import torch
import torch.distributed as dist
from absl import flags
from absl.testing import parameterized

import jtcoll
from jtcoll import testing

WORD = flags.DEFINE_string("sample_word", "default", "A flag that the ranks must see.")


def rank():
    return jtcoll.world().rank


def check_world():
    size = jtcoll.world().size
    assert jtcoll.all_reduce(torch.tensor(1)).item() == size
    dist.barrier()


class Basics(testing.MultiProcessTestCase):
    world_size = 2

    @parameterized.parameters(1, 2)
    def test_passes(self, number):
        self.assertEqual(jtcoll.all_reduce(torch.tensor(number)).item(), 2 * number)
        self.assertEqual(jax.process_count(), 2)
        print("word:", WORD.value, "file:", self.create_tempfile().full_path)

    def test_fails(self):
        self.assertEqual(rank(), 0, "only on the second rank")
        jtcoll.barrier()

    def test_skips(self):
        self.skipTest("for a reason")


class Failures(testing.MultiProcessTestCase):
    world_size = 2

    def tearDown(self):
        if self._testMethodName == "test_in_tear_down" and rank() == 1:
            raise OSError("in tearDown")
        super().tearDown()

    def test_crash(self):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    def test_crash_of_rank_0(self):
        if rank() == 0:
            os._exit(0)
        jtcoll.barrier()

    def test_failure_beside_a_skip(self):
        if rank() == 0:
            self.skipTest("not this")
        time.sleep(0.1)
        raise KeyError("but this")

    def test_in_a_subtest(self):
        for number in range(3):
            with self.subTest(number=number):
                self.assertNotEqual((rank(), number), (1, 1))

    def test_in_tear_down(self):
        pass

    def test_skipped_through_pytest(self):
        import pytest

        pytest.skip("its own way")

    @unittest.expectedFailure
    def test_known_to_fail(self):
        self.assertEqual(rank(), 0)

    def test_passes_after_all_that(self):
        check_world()


class Hangs(testing.MultiProcessTestCase):
    timeout = 1

    def test_hang(self):
        def wait_in_native_code():
            dist.barrier()

        def stop():
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)

        [wait_in_native_code, stop, lambda: self.skipTest("alone")][rank()]()


class Reuse(testing.MultiProcessTestCase):
    world_size = 2

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.own_rank = rank()

    @classmethod
    def tearDownClass(cls):
        print("class torn down")
        super().tearDownClass()

    def setUp(self):
        super().setUp()
        check_world()
        self.assertEqual(self.own_rank, rank())
        self.record_property("pid", os.getpid())

    def test_1_plain(self):
        pass

    def test_2_aborts(self):
        jtcoll.barrier()
        if rank() == 1:
            time.sleep(0.05)
            jtcoll.world().abort()

    def test_3_shuts_down(self):
        jtcoll.shutdown()

    def test_4_plain(self):
        pass


class BadClassTearDown(testing.MultiProcessTestCase):
    world_size = 2

    @classmethod
    def tearDownClass(cls):
        assert rank() == 0, "in tearDownClass"

    def test_passes(self):
        pass


class BadClassSetUp(testing.MultiProcessTestCase):
    world_size = 2

    @classmethod
    def setUpClass(cls):
        assert rank() == 0, "in setUpClass"

    def test_never_runs(self):
        pass


class Sizes(testing.MultiProcessTestCase):
    def record(self):
        self.assertEqual(self.world_size, jtcoll.world().size)
        self.record_property("size", self.world_size)

    def test_default(self):
        self.record()

    @testing.requires_devices(2)
    @parameterized.parameters([0])
    def test_outer(self, _):
        self.record()

    @parameterized.named_parameters(("_named", 0))
    @testing.requires_devices(2)
    def test_inner(self, _):
        self.record()

    @testing.requires_devices(2, "cuda")
    def test_cuda(self):
        self.record()


class Nccl(testing.MultiProcessTestCase):
    backend = "nccl"

    def test_it(self):
        pass


class UnknownBackend(Nccl):
    backend = "nope"


class NoRanks(Nccl):
    backend = None
    world_size = 0


if __name__ == "__main__":
    testing.main()
