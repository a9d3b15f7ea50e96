"""A drawn example. It is held as code, so what a failure prints is exactly what ran."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from zoo import models, nn
from zoo._base import Loss, ShardingWarning, takes
from zoo._parallel import batched
from zoo._sharding import parts_of
from zoo.nn import call_part, split_key
from zoo.testing._mismatch import Difference


class Code(str):
    """A Python expression."""

    __repr__ = str.__str__


def call(function: str, *arguments: Any, **keywords: Any) -> Code:
    listed = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
    return Code(f"{function}({', '.join(listed)})")


class Chain(eqx.Module):
    """Applies layers in turn to one sequence, and gives each the keyword arguments that it takes.

    Args:
        layers: zoo's, or stock ones, which are mapped over the tokens.
    """

    layers: list[Any]

    def __call__(self, x: Array, *, key: PRNGKeyArray | None = None, **options: Any) -> Array:
        for layer, own_key in zip(self.layers, split_key(key, len(self.layers)), strict=True):
            taken = {name: value for name, value in options.items() if takes(layer, name)}
            x = call_part(layer, x, key=own_key, **taken)
        return x


def loss_fn(model: Any, batch: Mapping[str, Array], key: PRNGKeyArray, state: Any = None) -> Loss:
    """The loss of a drawn case: a smooth function in which each output counts differently.

    Args:
        model: any model that gives one array.
        batch: its input as `x`, and its keyword arguments.
        key: for dropout.
        state: the model's `eqx.nn.State`, if it has one.
    """
    options = {name: value for name, value in batch.items() if name != "x"}
    if state is None:
        y = batched(model)(batch["x"], **options, key=key)
    else:
        y, state = batched(model)(batch["x"], **options, state=state, key=key)
    # An example's targets follow from its input, and not from its place in a microbatch.
    phases = 7 * jnp.asarray(batch["x"], jnp.float32).reshape(len(y), -1)[:, :4].sum(
        1, keepdims=True
    )
    targets = jnp.sin(phases + jnp.arange(y[0].size, dtype=jnp.float32)[None]).reshape(y.shape)
    return Loss(((y - targets) ** 2).mean(), state=state)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Case:
    """A mesh, a model and a batch, as `layers`, `models` and `families` draw them.

    Attributes:
        mesh: the mesh.
        model: the model, not yet placed.
        batch: a dict of NumPy arrays: the model's input first, then its keyword arguments.
        code: a program that makes those three, as `mesh`, `model` and `batch`.
    """

    _sizes: Mapping[str, int]
    _model: Code
    _batch: Mapping[str, Code]
    _imports: tuple[Any, ...] = ()
    _own_weights: bool = False  # the user's layer may need its initial values
    _loss: Code = Code("strategies.loss_fn")  # noqa: RUF009
    _optimizer: Code = Code("optax.sgd(0.1)")  # noqa: RUF009
    _options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def code(self) -> str:
        imports = [f"from {_module_of(x)} import {x.__name__}" for x in self._imports]
        return "\n".join([*_PREAMBLE, *imports, "zoo.use_cpu_devices(8)", *self._definitions])

    @property
    def _definitions(self) -> list[str]:
        model = str(self._model)
        if not self._own_weights:
            model = f"zoo.testing.with_random_weights(eqx.filter_eval_shape(lambda: {model}))"
        return [
            "key, random = jax.random.key(0), np.random.default_rng(0)",
            f"mesh = {call('zoo.make_mesh', **{'data': 1, **self._sizes})}",
            f"model = {model}",
            f"batch = {dict(self._batch)}",
        ]

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        values = {x.__name__: x for x in self._imports}
        exec("\n".join([*_PREAMBLE, *self._definitions]), values)
        return values

    @property
    def mesh(self) -> Mesh:
        return self._values["mesh"]

    @property
    def model(self) -> Any:
        return self._values["model"]

    @property
    def batch(self) -> dict[str, Any]:
        return self._values["batch"]

    def __repr__(self) -> str:
        return f"<{self._model} on {dict(self._sizes)}>"

    def assert_same_outputs(self, **options: Any) -> list[Difference]:
        """Runs `zoo.testing.assert_same_outputs`, with `options`. A failure prints its code."""
        first, *rest = (Code(f"batch[{name!r}]") for name in self._batch)
        keywords = dict(zip(list(self._batch)[1:], rest, strict=True))
        arguments = Code("model"), first
        return self._run("assert_same_outputs", *arguments, **keywords, **options)

    def assert_same_training(self, **options: Any) -> list[Difference]:
        """Runs `zoo.testing.assert_same_training`, with `options`. A failure prints its code."""
        options = {"optimizer": self._optimizer, **self._options, **options}
        if parts_of(self.model, eqx.nn.StateIndex):
            options["model_state"] = Code("eqx.nn.State(model)")
        arguments = Code("model"), self._loss, Code("batch")
        return self._run("assert_same_training", *arguments, **options)

    def _run(self, name: str, *arguments: Any, **options: Any) -> list[Difference]:
        def value(x: Any) -> Any:
            return eval(x, self._values) if isinstance(x, Code) else x

        check: Callable[..., list[Difference]] = value(Code(f"zoo.testing.{name}"))
        options = {"meshes": Code("mesh"), **options}
        try:
            # Some sizes are awkward on purpose.
            with warnings.catch_warnings(action="ignore", category=ShardingWarning):
                return check(*map(value, arguments), **{k: value(x) for k, x in options.items()})
        except Exception as error:
            last = call(f"zoo.testing.{name}", *arguments, **options)
            error.add_note(f"To reproduce this:\n\n{self.code}\n{last}")
            raise


_PREAMBLE = [
    "import equinox as eqx, jax, numpy as np, optax, zoo",
    "from zoo import COLUMN, REPLICATED, ROW, Split, nn",
    "from zoo.testing import strategies",
]


def _module_of(thing: Any) -> str:
    public = (module for module in (models, nn) if thing in vars(module).values())
    return next((module.__name__ for module in public), thing.__module__)
