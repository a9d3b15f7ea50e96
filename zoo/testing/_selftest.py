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
from zoo._analysis import kernels_of
from zoo._kernels import using
from zoo._parallel import batched
from zoo._sharding import AXES, mesh_from, to_host, weights_in
from zoo._train import Trainer

_TIMED_STEPS = 3
_KEEP_GRADIENTS = optax.chain(optax.trace(0.0), optax.set_to_zero())  # and leave the weights


class Case(NamedTuple):
    name: str
    mesh: Mesh
    make: Callable[[], tuple[Any, Callable[..., Any], Any]]  # a model, its loss and a batch
    options: dict[str, Any] = {}  # noqa: RUF012


class Outcome(NamedTuple):
    fault: str | None
    difference: float  # the largest, in the loss or a gradient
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


def allowed_difference(compute_dtype: str) -> float:
    """By default, an accelerator rounds the operands of float32 products too."""
    return 1e-4 if compute_dtype == "float32" and jax.default_backend() == "cpu" else 0.04


def run_case(case: Case, compute_dtype: str) -> Outcome:
    """One step as in training, beside the plain formulas on one device in full float32."""
    model, loss, batch = case.make()
    difference, seconds, kernels, fault = math.nan, math.nan, [], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with using("reference"), jax.default_matmul_precision("highest"):
                expected, _ = _step(Trainer(loss, _KEEP_GRADIENTS, mesh_from({})), model, batch, 1)
            trainer = Trainer(
                loss, _KEEP_GRADIENTS, case.mesh, compute_dtype=compute_dtype, **case.options
            )
            found, seconds = _step(trainer, model, batch, 1 + _TIMED_STEPS)
            difference, where = _largest_difference(found, expected)
            if not difference <= allowed_difference(compute_dtype):
                fault = f"The {where} differs from the reference by {difference:.2%}."
            kernels = kernels_of(trainer._step, model, batch)
        except Exception as error:  # whatever fails here is what the report is for
            fault = f"{type(error).__name__}: {str(error).strip()[:600]}"
    return Outcome(fault, difference, seconds, kernels, sorted({str(x.message) for x in caught}))


def _step(trainer: Trainer, model: Any, batch: Any, count: int) -> tuple[dict[str, Any], float]:
    """The loss and the gradients, and the least time of so many steps."""
    state, times = trainer.init(model, key=jax.random.key(0)), []
    for _ in range(count):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(trainer.step(state, batch))
        times.append(time.perf_counter() - start)
    gradients = weights_in(to_host(state.opt_state[0].trace))
    results = {f"gradient of {leaf.path}": leaf.value for leaf in gradients}
    return results | {"loss": np.asarray(metrics["loss"])}, min(times)


def _largest_difference(found: dict[str, Any], expected: dict[str, Any]) -> tuple[float, str]:
    """As a share of the array's norm. A gradient of zero is held to the others' size."""
    norms = {name: float(np.linalg.norm(x)) for name, x in expected.items()}
    least = 1e-3 * max(norm for name, norm in norms.items() if name != "loss")
    shares = {
        name: np.linalg.norm(found[name] - x) / max(norms[name], least)
        for name, x in expected.items()
    }
    return max((float(np.nan_to_num(x, nan=math.inf)), name) for name, x in shares.items())
