"""Every private name of JAX or Torch that jtcoll uses, a file for each area.

Each file has a test in tests/compat/ that says what moved when a release breaks it. This file
imports none of them, so that Torch-only programs never load JAX.
"""
