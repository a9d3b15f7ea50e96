"""How time and memory grow. Each case runs in a process of its own.

python -m benchmarks.growth data|depth|length|devices|chips|sequence-parallel [CASE...]
"""

import dataclasses
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from PIL import Image

import zoo
from zoo._sharding.showing import format_bytes
from zoo.models import Llama, LlamaConfig

SMALL = LlamaConfig(
    vocab_size=1024, hidden_size=128, num_layers=2, num_heads=4, intermediate_size=384
)
LLAMA_8B = LlamaConfig(vocab_size=128256, num_kv_heads=8, intermediate_size=14336, remat=True)
LLAMA_70B = dataclasses.replace(
    LLAMA_8B, hidden_size=8192, num_layers=80, num_heads=64, intermediate_size=28672
)


def _explained(config: LlamaConfig, mesh: Any, *shape: int, **options: Any) -> Any:
    trainer = zoo.Trainer(zoo.losses.language_modeling, optax.adamw(1e-3), mesh, **options)
    model = eqx.filter_eval_shape(Llama, config, key=jax.random.key(0))
    return zoo.explain(trainer, model, {"tokens": jax.ShapeDtypeStruct(shape, "int32")})


def _held(memory: Any) -> str:
    state = format_bytes(memory.weights + memory.optimizer)
    return f"state {state}, temporaries {format_bytes(memory.temporaries)}"


def _timed(config: LlamaConfig, *shape: int) -> str:
    key, mesh, batch = jax.random.key(0), zoo.make_mesh(data=1), {"tokens": np.zeros(shape, "i4")}
    trainer = zoo.Trainer(zoo.losses.language_modeling, optax.adamw(1e-3), mesh)
    state, times = trainer.init(Llama(config, key=key), key=key), []
    for _ in range(4):
        start = time.perf_counter()
        state = jax.block_until_ready(trainer.step(state, batch)[0])
        times.append(time.perf_counter() - start)
    step, memory = statistics.median(times[1:]), _explained(config, mesh, *shape).memory
    return f"compile {times[0] - step:.1f} s, step {step:.3f} s, {_held(memory)}"


def data(count: str) -> str:
    """An epoch over this many JPEG files of 192x192."""
    with tempfile.TemporaryDirectory() as folder:
        (photos := Path(folder) / "class").mkdir()
        Image.fromarray(np.random.default_rng(0).integers(0, 64, (192, 192, 3), "u1")).save(
            photos / "0.jpg"
        )
        for i in range(1, int(count)):
            (photos / f"{i}.jpg").hardlink_to(photos / "0.jpg")
        batches = zoo.data.batches(zoo.data.load(folder, size=192), 64)
        next(iter(batches))
        start, total = time.perf_counter(), sum(len(batch["label"]) for batch in batches)
    return f"{total / (time.perf_counter() - start):.0f} images/s"


def depth(layers: str) -> str:
    return _timed(dataclasses.replace(SMALL, num_layers=int(layers)), 4, 256)


def length(tokens: str) -> str:
    return _timed(SMALL, 1, int(tokens))


def devices(count: str) -> str:
    zoo.use_cpu_devices(int(count))
    config = dataclasses.replace(SMALL, hidden_size=512, intermediate_size=1536, num_layers=8)
    memory = _explained(config, zoo.make_mesh(fsdp=-1), 8, 256).memory
    return _held(memory)


def _on_tpus(config: LlamaConfig, topology: str, batch: int | None = None, **sizes: int) -> str:
    mesh = zoo.make_mesh(fsdp=-1, **sizes, devices=zoo.tpu_devices(topology))
    report = _explained(config, mesh, batch or mesh.size, 2048, compute_dtype="bfloat16")
    memory, moved = report.memory, sum(c.bytes for c in report.collectives)
    return (
        f"{_held(memory)}, fits {report.fits}, moved {format_bytes(moved)}, "
        f"estimated step {report.seconds:.2f} s, unread {report.unread}"
    )


def chips(case: str) -> str:
    """One sequence of 2,048 tokens a chip, with fsdp, rematerialisation and bfloat16."""
    size, topology = case.split("@")
    return _on_tpus({"8B": LLAMA_8B, "70B": LLAMA_70B}[size], topology)


def sequence_parallel(setting: str) -> str:
    config = dataclasses.replace(
        SMALL, hidden_size=1024, num_heads=8, intermediate_size=2816, num_layers=24
    )
    config = dataclasses.replace(config, remat=True, sequence_parallel=setting == "on")
    return _on_tpus(config, "v5e:2x2", 8, tensor=4)


CASES = {
    "data": ["2000", "20000"],
    "depth": ["2", "20"],
    "length": ["1280", "12800"],
    "devices": ["1", "2", "4", "8"],
    "chips": ["8B@v6e:2x4", "8B@v5e:8x8", "70B@v6e:16x16"],
    "sequence-parallel": ["off", "on"],
}


def main() -> None:
    name, *cases = sys.argv[1:]
    if len(cases) != 1:
        for case in cases or CASES[name]:
            subprocess.run([sys.executable, "-m", "benchmarks.growth", name, case], check=True)
        return
    start, result = time.perf_counter(), globals()[name.replace("-", "_")](cases[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    print(
        f"{name} {cases[0]}: {result} (took {time.perf_counter() - start:.0f} s and {peak:.0f} MiB)"
    )


if __name__ == "__main__":
    main()
