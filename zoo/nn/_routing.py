"""Choosing each token's experts."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo._base import UsageError, check_count
from zoo._kernels import widened


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routing:
    """How a `MixtureOfExperts` turns its router's logits into choices. The default is Mixtral's.

    Args:
        scoring: "softmax" over the experts, or a "sigmoid" of each.
        normalise: whether the chosen experts' scores are divided by their sum.
        scale: they are then multiplied by this, which gives their shares.
        groups: the experts form this many groups, each ranked by the sum of its best two.
        top_groups: only the experts of so many groups can be chosen.
        selection_bias: whether the layer has a bias that is added to the scores for choosing, but
            not for the shares. It gets no gradient.
        bias_rate: a `Trainer` that trains the router lowers the bias of each overloaded expert by
            this much in a step, and raises the others'. With 0, it stays as it is.
        temperature: the router's logits are divided by this.
    """

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    selection_bias: bool = False
    bias_rate: float = 0.001
    temperature: float = 1.0

    def __post_init__(self) -> None:
        check_count("top_groups", self.top_groups)
        check_count("groups", self.groups, self.top_groups)
        if not self.temperature > 0:
            raise UsageError(f"temperature must be above 0, but is {self.temperature}.")
        if self.scoring not in ("softmax", "sigmoid"):
            raise UsageError(f'scoring is {self.scoring!r}; use "softmax" or "sigmoid".')


def check_routing(routing: Routing, experts: int, top_k: int) -> None:
    check_count("top_k", top_k)
    if top_k > experts:
        raise UsageError(f"top_k={top_k} is more than num_experts={experts}.")
    if experts % routing.groups or top_k > experts // routing.groups * routing.top_groups:
        raise UsageError(
            f"groups={routing.groups} must divide the {experts} experts, and top_groups="
            f"{routing.top_groups} of them must hold top_k={top_k}."
        )


def scores_of(logits: Float[Array, "time experts"], routing: Routing) -> Array:
    logits = widened(logits) / routing.temperature
    return jax.nn.softmax(logits) if routing.scoring == "softmax" else jax.nn.sigmoid(logits)


def choose(
    scores: Float[Array, "time experts"], top_k: int, routing: Routing
) -> Int[Array, "time top_k"]:
    if routing.top_groups < routing.groups:
        grouped = scores.reshape(len(scores), routing.groups, -1)
        best = _top(grouped, min(2, grouped.shape[-1]))
        groups = _top(picked(grouped, best).sum(-1), routing.top_groups)
        allowed = jax.nn.one_hot(groups, routing.groups, dtype=bool).any(1)
        scores = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
    return _top(scores, top_k)


def shares_of(scores: Float[Array, "time top_k"], routing: Routing) -> Float[Array, "time top_k"]:
    if routing.normalise:
        scores = scores / (scores.sum(-1, keepdims=True) + 1e-20)
    return routing.scale * scores


def picked(scores: Float[Array, "*any all"], chosen: Int[Array, "*any few"]) -> Array:
    marks = jax.nn.one_hot(chosen, scores.shape[-1], dtype=bool)
    return jnp.where(marks, scores[..., None, :], 0).sum(-1)


def _top(scores: Float[Array, "*any all"], count: int) -> Int[Array, "*any count"]:
    """Where the highest scores are. The compiler would gather a split batch for `lax.top_k`."""
    chosen = []
    for _ in range(count):
        chosen.append(jnp.argmax(scores, axis=-1))
        taken = jax.nn.one_hot(chosen[-1], scores.shape[-1], dtype=bool)
        scores = jnp.where(taken, -jnp.inf, scores)
    return jnp.stack(chosen, axis=-1)
