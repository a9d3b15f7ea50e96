"""The library leaves the process as it found it."""

import importlib.util

import pytest

import zoo
from tests.helpers import script

PROGRAM = """
import ctypes, logging, os, pathlib, signal, sys, warnings
import jax, numpy as np, optax, orbax.checkpoint, zoo

def settings():
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    return (
        sys.unraisablehook, list(warnings.filters), dict(os.environ), dict(jax.config.values),
        [(logger.level, list(logger.filters)) for logger in loggers],
        signal.getsignal(signal.SIGTERM),
    )

calls, folder = [], pathlib.Path(sys.argv[1])
class Libc:
    mallopt = staticmethod(lambda *arguments: calls.append(arguments))
real = ctypes.CDLL
ctypes.CDLL = lambda name, *a, **k: Libc if name is None else real(name, *a, **k)

key = jax.random.key(0)
before, during = settings(), []
trainer = zoo.Trainer(lambda m, x, key: zoo.batched(m)(x).sum(), optax.sgd(0.1), zoo.make_mesh())
state = trainer.init(zoo.nn.Linear(2, 2, key=key), key=key)
watch = lambda *_: during.append(settings()[:-1])
state = trainer.fit(state, [np.ones((2, 2))], checkpoint_dir=folder, callbacks=[watch])
for file in folder.glob("1/arrays/**/d/*"):
    file.write_bytes(b"")
try:
    zoo.load_checkpoint(folder, state)
except zoo.UsageError:
    print(settings() == before, during == [before[:-1]], len(calls))
zoo.use_cpu_devices(1)
print(len(calls))
"""


@pytest.mark.slow
def test_only_use_cpu_devices_sets_anything(tmp_path):
    assert script(PROGRAM, tmp_path).split() == ["True", "True", "0", "3"]


def test_without_libtpu_a_topology_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(
        zoo.UsageError, match=r'needs the package libtpu.*pip install "jax\[tpu\]=='
    ):
        zoo.tpu_devices("v5e:2x2")
