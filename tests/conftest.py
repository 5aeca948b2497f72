"""Gives absltest under pytest what `absltest.main` would: parsed flags, for `create_tempdir`."""

import pytest
from absl import flags
from absl.testing import absltest


@pytest.fixture(autouse=True, scope="session")
def _absl_flags(tmp_path_factory):
    flags.FLAGS(["pytest", f"--{absltest.TEST_TMPDIR.name}={tmp_path_factory.mktemp('absl')}"])
