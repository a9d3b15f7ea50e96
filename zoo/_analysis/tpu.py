"""TPUs that are not there."""

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import jax

from zoo._base import UsageError

_RANKS = {"v4": 3, "v5e": 2, "v5p": 3, "v6e": 2}


@contextlib.contextmanager
def _without_host_warnings() -> Iterator[None]:
    """libtpu writes straight to the descriptor that it found no TPU host, which we know."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@contextlib.contextmanager
def _as_no_tpu_host() -> Iterator[None]:
    """Unless told before it loads, libtpu asks a cloud metadata server which host this is.

    It also takes a lock that is meant for real chips, which would keep a second process from
    compiling.
    """
    added = {"TPU_SKIP_MDS_QUERY", "ALLOW_MULTIPLE_LIBTPU_LOAD"} - os.environ.keys()
    os.environ.update(dict.fromkeys(added, "1"))
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def tpu_devices(topology: str) -> list[Any]:
    """One device for each chip of a TPU slice. They can compile, but not run. Needs libtpu.

    While that loads, `TPU_SKIP_MDS_QUERY=1` is set, without which it asks a cloud metadata server.
    If a step does not fit, the compiler gives no program, and a report has only weights and memory.

    Args:
        topology: the generation and the slice's shape, such as "v5e:4x4" or "v5p:4x4x4".
    """
    match = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*)+)", topology)
    if not match or _RANKS.get(match[1]) != match[2].count("x") + 1:
        raise UsageError(
            f"Cannot read the topology {topology!r}. Write it as v5e:4x4 or v6e:16x16, or with "
            "three sizes as v4:2x2x4 or v5p:4x4x4."
        )
    if importlib.util.find_spec("libtpu") is None:
        raise UsageError(
            "Compiling for TPUs needs the package libtpu, which exists for Linux on x86-64. "
            f'Install it with: pip install "jax[tpu]=={jax.__version__}"'
        )
    from jax.experimental import topologies

    # A v4's two cores act as one device in the cloud, but as two by default here.
    options = {"chip_config_name": "megacore"} if match[1] == "v4" else {}
    try:
        with _as_no_tpu_host(), _without_host_warnings():
            return list(topologies.get_topology_desc(topology, "tpu", **options).devices)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"libtpu has no slice {topology}: {str(error).splitlines()[0]}") from error
