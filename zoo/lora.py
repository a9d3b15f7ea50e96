"""Low-rank adaptation of linear layers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from zoo._base import UsageError, check_count, first_few, inherits, warn
from zoo._sharding import (
    Split,
    constrain,
    gathered,
    is_shaped,
    matching,
    param,
    parts_of,
    path_name,
    split_of,
)
from zoo.nn import Linear, call_part, is_new, is_tokenwise

__all__ = ["apply", "merge", "trainable"]

T = TypeVar("T")


def _inherited(base: eqx.Module, dim: int) -> Split:
    split = split_of(base, "weight")
    axes = [axis if i == dim else None for i, axis in enumerate(split.axes[-2:] or (None, None))]
    return Split(*axes, unit=split.unit if any(axes) else 1)


class Adapted(eqx.Module):
    """`base(x) + scale * b @ a @ x`. `b` splits as the base's outputs do, and `a` as its inputs."""

    base: Any
    a: Float[Array, "rank in"] = param(lambda self: _inherited(self.base, 1))
    b: Float[Array, "out rank"] = param(lambda self: _inherited(self.base, 0))
    scale: float = eqx.field(static=True)
    _adapts_base: ClassVar[bool] = True  # for zoo.batched

    @property
    def in_features(self) -> Any:
        return self.base.in_features

    @property
    def out_features(self) -> Any:
        return self.base.out_features

    @property
    def tokenwise(self) -> bool:
        return is_tokenwise(self.base)

    def __call__(self, x: Array, *, key: PRNGKeyArray | None = None) -> Array:
        layer, y = gathered(self), call_part(self.base, x)
        if self.in_features == "scalar":
            x = x[..., None]
        low = constrain(jnp.einsum("...i,ri->...r", x.astype(layer.a.dtype), layer.a), Split(None))
        update = self.scale * jnp.einsum("...r,or->...o", low, layer.b).reshape(y.shape)
        return (y + update).astype(y.dtype)


def _is_adapted(x: Any) -> bool:
    return isinstance(x, Adapted)


def _is_linear(x: Any) -> bool:
    return isinstance(x, Linear | eqx.nn.Linear | Adapted)


def apply(
    model: T,
    patterns: str | Sequence[str],
    rank: int = 8,
    *,
    alpha: float | None = None,
    key: PRNGKeyArray,
) -> T:
    """A copy of a model with adapters on some linear layers. Its outputs start unchanged.

    The adapters are in float32, also on a base in half precision.

    Args:
        model: any model with `zoo.nn.Linear` or `eqx.nn.Linear` layers, stacked or not.
        patterns: match the paths of those layers, or of their weights, as in `zoo.annotate`.
        rank: of each adapter.
        alpha: the update is scaled by `alpha / rank`; by default, by 1.
        key: for the initial values.

    Example:
        `zoo.lora.apply(model, ["**.query", "**.value"], rank=4, key=key)`
    """
    check_count("rank", rank)
    nodes, structure = jax.tree.flatten_with_path(model, is_leaf=_is_linear)
    paths = [path_name(keys) for keys, node in nodes if _is_linear(node)]
    chosen = {
        path
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        for path in matching(pattern.removesuffix(".weight"), paths, "linear layer")
    }
    if not chosen:
        raise UsageError('Give at least one pattern, such as "**.query".')
    wrappers = parts_of(model, (eqx.nn.WeightNorm, eqx.nn.SpectralNorm))
    normalised = tuple(f"{path}.layer.".lstrip(".") for path in wrappers)

    def adapt(path: str, layer: Any) -> Adapted:
        if _is_adapted(layer):
            raise UsageError(f"{path} already has an adapter. Call zoo.lora.merge first.")
        if not is_shaped(layer.weight) or f"{path}.".startswith(normalised):
            raise UsageError(
                f"{path} cannot have an adapter: its weight is tied by eqx.nn.Shared, or set by "
                "WeightNorm or SpectralNorm. Choose patterns that leave it out."
            )
        *stacked, outputs, inputs = layer.weight.shape
        # In bfloat16, an update of under 1/256 of a weight would be rounded away.
        limit, dtype = 1 / math.sqrt(inputs), jnp.promote_types(layer.weight.dtype, jnp.float32)
        own_key = jax.random.fold_in(key, paths.index(path))
        a = jax.random.uniform(own_key, (*stacked, rank, inputs), dtype, -limit, limit)
        scale = 1.0 if alpha is None else alpha / rank
        return Adapted(layer, a, jnp.zeros((*stacked, outputs, rank), dtype), scale)

    return jax.tree.unflatten(
        structure,
        [
            adapt(path, node) if (path := path_name(keys)) in chosen else node
            for keys, node in nodes
        ],
    )


def trainable(model: PyTree) -> PyTree[bool]:
    """The filter for `Trainer(trainable=...)`: True at the adapters, and at any new head.

    Args:
        model: from `apply`.
    """

    def mark(node: Any) -> Any:
        if _is_adapted(node):
            unmarked = jax.tree.map(lambda _: False, node)
            return eqx.tree_at(
                lambda n: (n.base, n.a, n.b), unmarked, (mark(node.base), True, True)
            )
        return jax.tree.map(lambda _: is_new(node), node)

    marks = jax.tree.map(mark, model, is_leaf=_is_linear)
    if not parts_of(model, Adapted):
        raise UsageError(
            "There is no adapter here. Call zoo.lora.apply first, then pass "
            "trainable=zoo.lora.trainable(model)."
        )
    return marks


def _has_own_call(layer: Any) -> bool:
    return not any(inherits(layer, kind, "__call__") for kind in (Linear, eqx.nn.Linear))


def merge(model: T) -> T:
    """Folds every adapter into its weight, giving back the model's original structure.

    Args:
        model: from `apply`. One without adapters comes back as it is.
    """
    if own := [path for path, node in parts_of(model, Adapted).items() if _has_own_call(node.base)]:
        warn(
            f"The class of {first_few(own)} has a __call__ of its own. If that masks or scales the "
            "weight, merging changes the outputs: compare them, or keep the adapters.",
            stacklevel=2,
        )

    def fold(node: Any) -> Any:
        if not _is_adapted(node):
            return node
        weight = node.base.weight
        wide = jnp.promote_types(weight.dtype, jnp.float32)
        update = jnp.matmul(node.b, node.a, precision="highest", preferred_element_type=wide)
        merged = (weight + node.scale * update).astype(weight.dtype)
        if isinstance(weight, jax.Array) and not isinstance(merged, jax.core.Tracer):
            merged = jax.device_put(merged, weight.sharding) if weight.committed else merged
        return eqx.tree_at(lambda layer: layer.weight, node.base, merged)

    return jax.tree.map(fold, model, is_leaf=_is_adapted)
