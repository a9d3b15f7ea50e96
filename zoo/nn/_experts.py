"""The mixture of experts."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo._base import UsageError, check_function, inherits, mark_of
from zoo._kernels import Experts, Gating, Routed, pad_to_multiple
from zoo._parallel import mix_experts
from zoo._sharding import (
    Split,
    ambient_sizes,
    constrain,
    gathered,
    param,
    resolve,
    split_of,
    statistic_field,
)
from zoo.nn._linear import Linear
from zoo.nn._parts import call_optional, call_part, is_tokenwise
from zoo.nn._routing import Routing, check_routing, choose, picked, scores_of, shares_of
from zoo.nn._weights import init_weight_and_bias

COUNTING = "counts_loads"  # the mark that the Trainer gives a layer whose selection bias it moves


class MixtureOfExperts(eqx.Module):
    """Gated feed-forward experts, of which a router picks `top_k` for each token.

    Args:
        dim: the size of the input's and the output's last dimension.
        hidden: the width of each expert, which `tensor` splits.
        num_experts: how many there are. The axis `expert` splits them.
        top_k: how many of them each token goes to.
        activation: an elementwise function.
        capacity_factor: by default no token is dropped. If given, an expert takes in training only
            this many times its even share of each row's unmasked tokens, earliest first, which
            bounds what the axis `expert` sends.
        routing: how experts are scored and chosen; by default the softmax's best, normalised.
        shared: a layer that every token goes through as well, such as a `FeedForward`.
        shared_gate: whether its output is multiplied by a sigmoid of each token, as in Qwen.
        use_bias: whether the router and the experts have biases, which are replicated.
        clamp: as in gpt-oss, a gate is at most this. The features that it acts on are kept within
            this of 0, and then have 1 added.
        expert_scales: whether each expert's share is multiplied by a weight of its own.
        router_norm: a norm for the router's input alone.
        input_norm: one for the input of the chosen experts, but not of `shared`.
        output_norm: one for their mixed output, before `shared` is added.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    router: Linear
    gate: Float[Array, "experts hidden dim"] = param(Split("expert", "tensor", None))
    up: Float[Array, "experts hidden dim"] = param(Split("expert", "tensor", None))
    down: Float[Array, "experts dim hidden"] = param(Split("expert", None, "tensor"))
    inference: bool
    top_k: int = eqx.field(static=True)
    capacity_factor: float | None = eqx.field(static=True)
    activation: Callable[[Array], Array] = eqx.field(static=True)
    routing: Routing = eqx.field(static=True)
    selection_bias: Float[Array, " experts"] | None = statistic_field()
    shared: Any
    shared_gate: Linear | None
    gate_bias: Float[Array, "experts hidden"] | None = param(ndim=2)
    up_bias: Float[Array, "experts hidden"] | None = param(ndim=2)
    down_bias: Float[Array, "experts dim"] | None = param(ndim=2)
    expert_scales: Float[Array, " experts"] | None = param(ndim=1)
    router_norm: Any
    input_norm: Any
    output_norm: Any
    clamp: float | None = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        activation: Callable[[Array], Array] = jax.nn.silu,
        *,
        capacity_factor: float | None = None,
        routing: Routing | None = None,
        shared: Any = None,
        shared_gate: bool = False,
        use_bias: bool = False,
        clamp: float | None = None,
        expert_scales: bool = False,
        router_norm: Any = None,
        input_norm: Any = None,
        output_norm: Any = None,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        routing = routing or Routing()
        check_routing(routing, num_experts, top_k)
        if capacity_factor is not None and not capacity_factor > 0:
            raise UsageError(f"capacity_factor must be positive or None, but is {capacity_factor}.")
        if shared_gate and shared is None:
            raise UsageError("shared_gate is for a shared layer. Give one as shared=.")
        router_key, *keys = jax.random.split(key, 4)
        self.router = Linear(dim, num_experts, use_bias, dtype, init_std=init_std, key=router_key)

        def experts(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
            make = jax.vmap(lambda key: init_weight_and_bias(key, shape, False, init_std, dtype))
            return make(jax.random.split(key, num_experts))[0]

        shapes = (hidden, dim), (hidden, dim), (dim, hidden)
        self.gate, self.up, self.down = map(experts, keys, shapes)
        check_function("activation", activation)
        self.top_k, self.activation = top_k, activation
        self.capacity_factor, self.inference = capacity_factor, False
        self.routing, self.shared = routing, shared
        self.selection_bias = jnp.zeros(num_experts) if routing.selection_bias else None
        self.shared_gate = None
        if shared_gate:
            gate_key = jax.random.fold_in(router_key, 2)
            self.shared_gate = Linear(dim, 1, False, dtype, init_std=init_std, key=gate_key)
        self.gate_bias, self.up_bias, self.down_bias = (
            jnp.zeros((num_experts, size), dtype) if use_bias else None for size, _ in shapes
        )
        self.expert_scales = jnp.ones(num_experts, dtype) if expert_scales else None
        self.router_norm, self.input_norm, self.output_norm = router_norm, input_norm, output_norm
        self.clamp = clamp

    @property
    def tokenwise(self) -> bool:
        dropless = self.capacity_factor is None or self.inference
        norms = self.router_norm, self.input_norm, self.output_norm
        parts = all(map(is_tokenwise, (self.router, self.shared, self.shared_gate, *norms)))
        return dropless and parts and inherits(self, MixtureOfExperts, "with_loss")

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        mask: Bool[Array, " time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """The output for one sequence `x`. `mask` is False at padding, and `key` is unused."""
        return self.with_loss(x, mask=mask)[0]

    def with_loss(
        self, x: Float[Array, "time dim"], *, mask: Bool[Array, " time"] | None = None
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the balancing loss over this sequence's unmasked tokens.

        The loss is the number of experts times the sum, over experts, of the share of tokens
        that chose each times its mean probability. Even routing gives `top_k`.

        Args:
            x: one sequence.
            mask: False at padding.
        """
        if x.ndim != 2:
            raise UsageError(f"Experts take one sequence of shape (time, dim), but got {x.shape}.")
        valid = jnp.ones(len(x), bool) if mask is None else mask.astype(bool)
        scores = scores_of(call_part(self.router, call_optional(self.router_norm, x)), self.routing)
        biased = scores if self.selection_bias is None else scores + self.selection_bias[None]
        chosen = choose(biased, self.top_k, self.routing)
        shares = shares_of(picked(scores, chosen), self.routing)
        picks = jax.nn.one_hot(chosen, len(self.up), dtype=bool)
        if self.expert_scales is not None:
            shares *= jnp.where(picks, self.expert_scales[None, None], 0).sum(-1)
        wanted, room = picks.any(1) & valid[:, None], None
        demand = wanted.sum(0, dtype=scores.dtype)
        if self.capacity_factor is not None and not self.inference:
            admitted, room = _within_capacity(wanted, valid, self.capacity_factor * self.top_k)
            chosen = jnp.where((picks & admitted[:, None]).any(-1), chosen, -1)
        # The shares stay in float32, for their gradients' sake.
        inputs = call_optional(self.input_norm, x).astype(self.up.dtype)
        y = call_optional(self.output_norm, self._mix(Routed(inputs, chosen, shares), room))
        if mark_of(self, COUNTING):
            y = _reporting(y, self.selection_bias, demand.astype(self.selection_bias.dtype))  # type: ignore[union-attr]
        if self.shared_gate is not None:
            y += jax.nn.sigmoid(call_part(self.shared_gate, x)) * call_part(self.shared, x)
        elif self.shared is not None:
            y += call_part(self.shared, x)
        count, probabilities = jnp.maximum(valid.sum(), 1), scores / scores.sum(-1, keepdims=True)
        load, mean = (
            wanted.sum(0) / count,
            jnp.where(valid[:, None], probabilities, 0).sum(0) / count,
        )
        return y, len(load) * (load * mean).sum()

    def _mix(self, tokens: Routed, room: int | None) -> Float[Array, "time dim"]:
        layer = gathered(self)
        split, _ = resolve(split_of(self, "up"), self.up.shape, ambient_sizes())
        groups = getattr(self.down, "steps", None)  # of 4 bits, which a device has whole
        if groups is not None and groups.shape[-1] % ambient_sizes().get("tensor", 1):
            split[1] = ()
        experts = Experts(layer.gate, layer.up, layer.down, layer.gate_bias, layer.up_bias)
        y = mix_experts(tokens, experts, Gating(self.activation, self.clamp), split, room)
        y = constrain(y, Split(None))
        if layer.down_bias is None:
            return y
        shares = (jax.nn.one_hot(tokens.chosen, len(self.up)) * tokens.shares[..., None]).sum(1)
        return (y + shares @ layer.down_bias).astype(y.dtype)


@jax.custom_vjp
def _reporting(y: Array, bias: Float[Array, " experts"], loads: Float[Array, " experts"]) -> Array:
    """`y`, with `loads` as the gradient of `bias`."""
    return y


def _report(loads: Array, d_y: Array) -> tuple[Array, Array, None]:
    # What an idle stage of a pipeline computes reaches no loss, and does not count.
    return d_y, jnp.where((d_y != 0).any(), loads, 0), None


_reporting.defvjp(lambda y, bias, loads: (y, loads), _report)


def _within_capacity(
    wanted: Bool[Array, "time experts"], valid: Bool[Array, " time"], choices: float
) -> tuple[Bool[Array, "time experts"], int]:
    """The earliest of each expert's tokens, with room for `choices` a token; and the most room."""
    time, experts = wanted.shape
    # By the number of real tokens, so that padding gives no expert more room.
    rooms = [min(math.ceil(round(choices / experts * n, 9)), n) for n in range(time + 1)]
    # Each device counts along its own part of the sequence, and only their totals travel.
    parts = ambient_sizes().get("context", 1)
    counts = jnp.cumsum(pad_to_multiple(wanted, parts).reshape(parts, -1, experts), axis=1)
    before = jnp.cumsum(counts[:, -1:], axis=0) - counts[:, -1:]
    place = (counts + before).reshape(-1, experts)[:time]
    return wanted & (place <= jnp.array(rooms)[valid.sum()]), rooms[-1]
