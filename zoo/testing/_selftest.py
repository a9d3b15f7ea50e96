"""Every kernel and every axis against the reference, on the devices at hand."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from zoo import losses, models, nn
from zoo._analysis import explain
from zoo._kernels import tuned_form
from zoo._parallel import batched
from zoo._sharding import AXES, mesh_from
from zoo._train import Trainer
from zoo.testing._training import assert_same_training

_TIMED_STEPS = 3


class Case(NamedTuple):
    name: str
    mesh: Mesh
    make: Callable[[], tuple[Any, Callable[..., Any], Any]]  # a model, its loss and a batch
    options: dict[str, Any] = {}  # noqa: RUF012


class Outcome(NamedTuple):
    fault: str | None
    closest: float  # the largest difference, as a share of what is allowed
    seconds: float  # of a step
    kernels: list[str]
    notes: list[str]


def _squares(model: Any, batch: dict[str, Any], key: Any) -> Any:
    inputs = dict(batch)
    return jnp.square(batched(model)(inputs.pop("x"), **inputs).astype(jnp.float32)).mean()


def _attention(length: int, packed: bool = False, **options: Any) -> tuple[Any, Any, Any]:
    layer = nn.Attention(64, 4, 2, head_size=64, key=jax.random.key(0), **options)
    batch: dict[str, Any] = {"x": np.float32(np.random.default_rng(0).normal(size=(2, length, 64)))}
    if packed:
        batch["segment_ids"] = np.int32(np.arange(length)[None] > [[length // 3], [length // 2]])
    return layer, _squares, batch


def _convolutions() -> tuple[Any, Any, Any]:
    images = np.float32(np.random.default_rng(0).normal(size=(8, 3, 32, 32)))
    return nn.Conv2d(3, 16, 3, key=jax.random.key(0)), _squares, {"x": images}


def _language_model(experts: bool, ways: int) -> tuple[Any, Any, Any]:
    """Every expert is chosen, since a router's near-tie may fall either way in half precision."""
    sizes: dict[str, Any] = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64}
    sizes |= {"num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "remat": True}
    tokens = np.random.default_rng(0).integers(0, 512, (2 * ways, 128), np.int32)
    if experts:
        config = models.MixtralConfig(**sizes, num_experts=2, top_k=2)
        model: Any = models.Mixtral(config, key=jax.random.key(0))
    else:
        model = models.Llama(models.LlamaConfig(**sizes), key=jax.random.key(0))
    return model, losses.language_modeling, {"tokens": tokens}


def selftest_cases() -> Iterator[Case]:
    """Each axis has the size 2, and `data` takes the other devices."""
    one, count, make = mesh_from({}), jax.device_count(), functools.partial
    yield Case("causal attention", one, make(_attention, 1280, causal=True))
    yield Case("packed texts in a window", one, make(_attention, 255, True, causal=True, window=64))
    yield Case("attention both ways", one, make(_attention, 197, True))
    yield Case("convolutions", one, _convolutions)
    yield Case("experts, and the loss in chunks", one, make(_language_model, True, 1))
    for axis in AXES if count % 2 == 0 else ["data"] * (count > 1):
        mesh = mesh_from({"data": -1} | ({} if axis == "data" else {axis: 2}))
        options = {"split_optimizer": axis == "data"}
        yield Case(axis, mesh, make(_language_model, axis == "expert", count), options)


def run_case(case: Case, compute_dtype: str) -> Outcome:
    model, loss, batch = case.make()
    options: dict[str, Any] = {"compute_dtype": compute_dtype, **case.options}
    trainer, fault = Trainer(loss, optax.adamw(1e-2), case.mesh, **options), None
    closest, seconds, kernels = math.nan, math.nan, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = assert_same_training(
                model, loss, batch, case.mesh, steps=1, kernels=[tuned_form()], **options
            )
            closest = max(each.error / each.allowed for each in found if each.allowed)
            seconds = _seconds_a_step(trainer, model, batch)
            kernels = sorted(set(explain(trainer, model, batch).kernels.values()))
        except Exception as error:  # whatever fails here is what the report is for
            fault = f"{type(error).__name__}: {str(error).strip()[:600]}"
    return Outcome(fault, closest, seconds, kernels, sorted({str(x.message) for x in caught}))


def _seconds_a_step(trainer: Trainer, model: Any, batch: Any) -> float:
    state, times = trainer.init(model, key=jax.random.key(0)), []
    for _ in range(1 + _TIMED_STEPS):
        start = time.perf_counter()
        state = jax.block_until_ready(trainer.step(state, batch)[0])
        times.append(time.perf_counter() - start)
    return min(times)
