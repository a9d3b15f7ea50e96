"""Giving a model adapters, and folding them in again."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from zoo._base import UsageError, check_count, check_number, inherits
from zoo._kernels import is_quantized
from zoo._sharding import is_shaped, matching, parts_of, path_name, weights_in
from zoo.lora._layers import ADAPTERS, Adapted, AdaptedTokens
from zoo.nn import AbstractVocabulary, Linear, MixtureOfExperts, call_part, dequantize, is_new

T = TypeVar("T")


def _is_adapted(x: Any) -> bool:
    return isinstance(x, ADAPTERS)


def _is_linear(x: Any) -> bool:
    return isinstance(x, Linear | eqx.nn.Linear | Adapted)


def apply(
    model: T,
    patterns: str | Sequence[str] | None = None,
    rank: int = 8,
    *,
    alpha: float | None = None,
    tokens: Sequence[int] = (),
    key: PRNGKeyArray,
) -> T:
    """A copy of a model with adapters on some linear layers. Its outputs start unchanged.

    The adapters are in float32, also on a base in half precision.

    Args:
        model: any model with `zoo.nn.Linear` or `eqx.nn.Linear` layers, stacked or not.
        patterns: match the paths of those layers, or of their weights, as in `zoo.annotate`. By
            default every linear layer, except a `head`, new layers and the routers of experts.
        rank: of each adapter.
        alpha: the update is scaled by `alpha / rank`; by default, by 1.
        tokens: whose rows of the embedding and of the output head are trained too. Adapters
            alone cannot teach a token that the base has never learned, such as a chat's end token.
        key: for the initial values.

    Example:
        `zoo.lora.apply(model, rank=4, key=key)`
    """
    check_count("rank", rank)
    check_number("alpha", 1 if alpha is None else alpha)
    nodes, structure = jax.tree.flatten_with_path(model, is_leaf=_is_linear)
    paths = [path_name(keys) for keys, node in nodes if _is_linear(node)]
    wrappers = parts_of(model, (eqx.nn.WeightNorm, eqx.nn.SpectralNorm))
    normalised = tuple(f"{path}.layer.".lstrip(".") for path in wrappers)

    def is_derived(path: str, layer: Any) -> bool:
        is_own = is_shaped(layer.weight) or is_quantized(layer.weight)
        return not is_own or f"{path}.".startswith(normalised)

    if patterns is None:
        whole = {"head", *(f"{x}.router".lstrip(".") for x in parts_of(model, MixtureOfExperts))}
        linears = {path_name(keys): node for keys, node in nodes if _is_linear(node)}
        chosen = {
            path
            for path, layer in linears.items()
            if path not in whole and not is_new(layer)
            if _is_adapted(layer) or not is_derived(path, layer)
        }
    else:
        chosen = {
            path
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            for path in matching(pattern.removesuffix(".weight"), paths, "linear layer")
        }
    if not chosen:
        raise UsageError('No linear layer was chosen. Give a pattern, such as "**.query".')

    def adapt(path: str, layer: Any) -> Adapted:
        if _is_adapted(layer):
            raise UsageError(f"{path} already has an adapter. Call zoo.lora.merge first.")
        if is_derived(path, layer):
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

    adapted = [
        adapt(path, node) if (path := path_name(keys)) in chosen else node for keys, node in nodes
    ]
    return with_tokens(jax.tree.unflatten(structure, adapted), tokens)


def with_tokens(model: T, tokens: Sequence[int]) -> T:
    """With an adapter for these tokens on each table of the vocabulary."""
    ids = tuple(sorted({int(token) for token in tokens}))
    if not ids:
        return model
    if not parts_of(model, AbstractVocabulary) or parts_of(model, AdaptedTokens):
        raise UsageError("tokens needs a model with a zoo.nn.Embedding that has no adapter yet.")

    def adapt(table: Any) -> Any:
        if not isinstance(table, AbstractVocabulary):
            return table
        if ids[0] < 0 or ids[-1] >= table.vocab_size:
            raise UsageError(
                f"The model has the tokens 0 to {table.vocab_size - 1}, but is to learn "
                f"{ids[0] if ids[0] < 0 else ids[-1]}. Is the tokenizer its own?"
            )
        dtype = jnp.promote_types(table.weight.dtype, jnp.float32)
        return AdaptedTokens(table, jnp.zeros((len(ids), table.weight.shape[-1]), dtype), ids)

    return jax.tree.map(adapt, model, is_leaf=lambda node: isinstance(node, AbstractVocabulary))


def trainable(model: PyTree) -> PyTree[bool]:
    """The filter for `Trainer(trainable=...)`: True at the adapters, and at any new head.

    Args:
        model: from `apply`.
    """

    def mark(node: Any) -> Any:
        if _is_adapted(node):
            return eqx.tree_at(
                lambda n: n.base, jax.tree.map(lambda _: True, node), mark(node.base)
            )
        return jax.tree.map(lambda _: is_new(node), node)

    marks = jax.tree.map(mark, model, is_leaf=lambda node: _is_linear(node) or _is_adapted(node))
    if not parts_of(model, ADAPTERS):
        raise UsageError(
            "There is no adapter here. Call zoo.lora.apply first, then pass "
            "trainable=zoo.lora.trainable(model)."
        )
    return marks


def merge(model: T, dtype: Any = None) -> T:
    """Folds every adapter into its weight, giving back the model's original structure.

    Args:
        model: from `apply`. One without adapters comes back as it is. A quantised weight that has
            one becomes floats.
        dtype: of the merged weights; by default at least float32. Half precision rounds away each
            change of under about 1/500 of a weight, and that is often most of what was learned.
    """

    def fold(keys: Any, node: Any) -> Any:
        if not _is_adapted(node):
            return node
        node = dequantize(node)
        weight, merged = node.base.weight, node.merged_weight()
        layer = eqx.tree_at(lambda layer: layer.weight, node.base, merged)
        if isinstance(node, Adapted) and _has_own_call(node.base):
            _check_same_outputs(node, layer, path_name(keys) or "The layer")
        merged = merged.astype(dtype or merged.dtype)
        if isinstance(weight, jax.Array) and not isinstance(merged, jax.core.Tracer):
            merged = jax.device_put(merged, weight.sharding) if weight.committed else merged
        return eqx.tree_at(lambda layer: layer.weight, node.base, merged)

    return jax.tree.map_with_path(fold, model, is_leaf=_is_adapted)


def without(model: T) -> T:
    """The model as it was before `apply`."""
    return jax.tree.map(lambda x: x.base if _is_adapted(x) else x, model, is_leaf=_is_adapted)


def _has_own_call(layer: Any) -> bool:
    return not any(inherits(layer, kind, "__call__") for kind in (Linear, eqx.nn.Linear))


def _check_same_outputs(adapted: Adapted, merged: Any, path: str) -> None:
    """A call of the user's own may mask or scale the weight, and would then the update too."""
    if any(isinstance(leaf.value, jax.core.Tracer) for leaf in weights_in(adapted)):
        raise UsageError(f"{path} has a __call__ of its own, so merge it outside jit.")
    x = jax.random.normal(jax.random.key(0), adapted.a.shape[-1:])

    def outputs(*layers: Any) -> list[Any]:
        return [
            call_part(layer, x[0] if adapted.in_features == "scalar" else x) for layer in layers
        ]

    for _ in adapted.a.shape[:-2]:
        outputs = eqx.filter_vmap(outputs)
    with jax.default_matmul_precision("highest"):
        expected, found, base = outputs(*eqx.nn.inference_mode((adapted, merged, adapted.base)))
    rounding = 8 * jnp.finfo(base.dtype).eps * jnp.abs(base).max()
    if jnp.abs(found - expected).max() > rounding + 1e-3 * jnp.abs(expected - base).max():
        raise UsageError(
            f"{path} has a __call__ of its own, with which the merged weight gives other outputs "
            "than the adapter. Keep the adapters, and save with zoo.save_checkpoint."
        )
