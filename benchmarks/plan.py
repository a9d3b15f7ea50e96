"""Times every valid mesh, and compares the fastest with `zoo.plan`'s first choice.

python -m benchmarks.plan 4        # or 8 devices; names after that pick workloads
"""

import statistics
import sys
import time
from typing import Any

import jax
import numpy as np
import optax

import zoo
from zoo._analysis.planning import valid_meshes
from zoo._sharding.mesh import describe, mesh_from

_RANDOM = np.random.default_rng(0)


def _classify(model: Any, batch: Any, key: Any) -> Any:
    return zoo.losses.classification(zoo.batched(model)(batch["x"]), batch["y"])


def _classifier(make: Any, *shape: int) -> tuple[Any, Any, Any]:
    return (
        make,
        _classify,
        {"x": _RANDOM.random(shape, "f4"), "y": _RANDOM.integers(0, 10, shape[0])},
    )


def _llama(width: int, *shape: int) -> tuple[Any, Any, Any]:
    config = zoo.models.LlamaConfig(
        vocab_size=1024, hidden_size=width, num_layers=3, num_heads=8, intermediate_size=3 * width
    )
    batch = {"tokens": _RANDOM.integers(0, 1024, shape)}
    return lambda key: zoo.models.Llama(config, key=key), zoo.losses.language_modeling, batch


def _mixtral() -> tuple[Any, Any, Any]:
    """It can use all six axes."""
    sizes: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 256, "num_heads": 8}
    config = zoo.models.MixtralConfig(vocab_size=1024, num_layers=4, num_experts=4, **sizes)
    batch = {"tokens": _RANDOM.integers(0, 1024, (8, 32))}
    return lambda key: zoo.models.Mixtral(config, key=key), zoo.losses.language_modeling, batch


WORKLOADS = {
    "small-mlp": _classifier(lambda key: zoo.models.MLP([784, 512, 10], key=key), 128, 784),
    "large-batch-mlp": _classifier(
        lambda key: zoo.models.MLP([784, 128, 128, 10], key=key), 4096, 784
    ),
    "wide-mlp": _classifier(lambda key: zoo.models.MLP([784, 4096, 4096, 10], key=key), 128, 784),
    "cnn": _classifier(lambda key: zoo.models.CNN(zoo.models.CNNConfig(), key=key), 128, 1, 28, 28),
    "small-batch-llama": _llama(384, 2, 32),
    "large-batch-llama": _llama(64, 64, 32),
    "mixtral": _mixtral(),
}


def compare(name: str, count: int) -> str:
    (make, loss, batch), key, sgd = WORKLOADS[name], jax.random.key(0), optax.sgd(1e-3)
    model = zoo.init_sharded(make, mesh_from({}), key=key)
    choice = zoo.plan(zoo.Trainer(loss, sgd, mesh_from({})), model, batch, jax.devices()[:count])[0]
    runs = {}
    for sizes in valid_meshes(model, count):
        trainer = zoo.Trainer(loss, sgd, mesh_from(sizes))
        runs[describe(sizes)] = [trainer, trainer.step(trainer.init(model, key=key), batch)[0], []]
    for turn in range(9):  # in turns, so that a slow spell of the machine hits every mesh
        best = min(min(run[2], default=0) for run in runs.values())
        for run in (run for run in runs.values() if turn < 3 or min(run[2]) < 1.5 * best):
            steps, start = max(int(0.05 / min(run[2], default=1)), 1), time.perf_counter()
            for _ in range(steps):
                run[1] = run[0].step(run[1], batch)[0]
            jax.block_until_ready(run[1])
            run[2].append((time.perf_counter() - start) / steps)
    times = {mesh: statistics.median(run[2]) for mesh, run in runs.items()}
    print(name, {mesh: round(t * 1e3, 1) for mesh, t in times.items()}, file=sys.stderr)
    chosen, fastest = describe(choice.mesh), min(times, key=times.__getitem__)
    return (
        f"| {name} | {count} | {len(times)} | {chosen} | {choice.seconds * 1e3:.3g} "
        f"| {times[chosen] * 1e3:.3g} | {fastest} | {times[chosen] / times[fastest]:.2f} "
        f"| {max(times.values()) / times[fastest]:.1f} |"
    )


def main() -> None:
    jax.config.update("jax_num_cpu_devices", count := int(sys.argv[1]))
    print(
        "| Workload | Devices | Meshes | Choice | Estimate | Measured | Fastest | Ratio | Worst |"
    )
    print("|---" * 9 + "|")
    for name in sys.argv[2:] or WORKLOADS:
        print(compare(name, count), flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
