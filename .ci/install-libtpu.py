"""Tries once to install libtpu, with the installer that the arguments name. It never fails."""

import importlib.metadata
import subprocess
import sys

requirement = f"jax[tpu]=={importlib.metadata.version('jax')}"
try:
    subprocess.run([*sys.argv[1:], "install", "-q", requirement], check=True, timeout=120)
except subprocess.SubprocessError:
    print("libtpu could not be installed, so the tests that compile for TPUs will be skipped.")
