"""Short causal convolutions, which keep their last few inputs as a cache."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._base import UsageError, check_count
from zoo._kernels import PADDING, add_bias, saving_only_inputs, widened
from zoo._sharding import COLUMN, ROW, Split, constrain, constrain_sequence, gathered, param
from zoo.nn._linear import Linear
from zoo.nn._parts import call_part
from zoo.nn._weights import init_weight_and_bias


class Tail(NamedTuple):
    """The last inputs, and their segments."""

    inputs: Float[Array, "earlier channels"]
    segments: Int[Array, " earlier"]


def mask_and_segments(
    layer: Any, x: Array, mask: Array | None, segment_ids: Array | None
) -> tuple[Bool[Array, " time"], Int[Array, " time"]]:
    """Checked and filled in. A state cannot forget, so neither may cover earlier tokens."""
    if x.ndim != 2:
        raise UsageError(
            f"{type(layer).__name__} takes one sequence of shape (time, dim), but got {x.shape}. "
            "Map over a batch with zoo.batched."
        )
    for name, given in (("mask", mask), ("segment_ids", segment_ids)):
        if given is not None and given.shape != (len(x),):
            raise UsageError(f"{name} must have shape ({len(x)},), but has {given.shape}.")
    return (
        jnp.ones(len(x), bool) if mask is None else jnp.asarray(mask, bool),
        jnp.asarray(jnp.zeros(len(x)) if segment_ids is None else segment_ids, jnp.int32),
    )


class ShortConv(eqx.Module):
    """Gives each channel a weighted sum of its own last few values.

    Args:
        channels: the size of the last dimension, which `tensor` splits.
        kernel_size: how many tokens it sees, with the current one.
        use_bias: whether to add a bias, which is replicated.
        unit: the channels are split only at multiples of this, such as a head's size.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    weight: Float[Array, "channels 1 kernel_size"] = param(
        lambda self: Split("tensor", None, None, unit=self.unit)
    )
    bias: Float[Array, " channels"] | None = param(ndim=1)
    unit: int = eqx.field(static=True)
    _mesh_axes = ("context",)
    _cached_parts = _per_token_parts = ()

    def __init__(
        self,
        channels: int,
        kernel_size: int = 4,
        use_bias: bool = False,
        *,
        unit: int = 1,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("channels", channels)
        check_count("kernel_size", kernel_size)
        shape, self.unit = (channels, 1, kernel_size), unit
        self.weight, self.bias = init_weight_and_bias(key, shape, use_bias, init_std, dtype)

    def init_cache(self, capacity: int) -> Tail:
        """An empty cache, whose size does not depend on `capacity`."""
        channels, _, size = self.weight.shape
        inputs = self._by_channels(jnp.zeros((size - 1, channels), self.weight.dtype))
        return Tail(inputs, jnp.full(size - 1, PADDING, jnp.int32))

    def __call__(
        self,
        x: Float[Array, "time channels"],
        *,
        mask: Bool[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        cache: Tail | None = None,
    ) -> Any:
        """The output for one sequence; with a `cache`, that and the new cache.

        Args:
            x: the tokens; with a `cache`, those that follow the cached ones.
            mask: False at padding, which counts as zeros.
            segment_ids: a token sees only its own segment.
            cache: from `init_cache`.
        """
        mask, segments = mask_and_segments(self, x, mask, segment_ids)
        tail, layer = self.init_cache(0) if cache is None else cache, gathered(self)
        inputs = jnp.concatenate([tail.inputs.astype(x.dtype), x])
        seen = jnp.concatenate([tail.segments, jnp.where(mask, segments, PADDING)])
        y = saving_only_inputs(_convolve)(inputs, seen, segments, layer.weight[:, 0].T)
        y = self._by_channels(add_bias(y, layer.bias).astype(x.dtype))
        if cache is None:
            return y
        kept = self._by_channels(inputs[len(x) :].astype(tail.inputs.dtype))
        return y, Tail(kept, seen[len(x) :])

    def _by_channels(self, x: Array) -> Array:
        return constrain(x, Split("tensor", unit=self.unit))


def _convolve(
    inputs: Float[Array, "longer channels"],
    seen: Int[Array, " longer"],
    segments: Int[Array, " time"],
    taps: Float[Array, "kernel_size channels"],
) -> Float[Array, "time channels"]:
    total: Any = 0
    for i, tap in enumerate(widened(taps)):
        earlier = slice(i, i + len(segments))
        total += jnp.where((seen[earlier] == segments)[:, None], inputs[earlier], 0) * tap[None]
    return total


class GatedShortConv(eqx.Module):
    """`output(output_gate(x) * conv(input_gate(x) * value(x)))`: LFM2's stand-in for attention.

    Args:
        dim: the size of the last dimension, which `tensor` splits inside.
        kernel_size: how many tokens it sees, with the current one.
        use_bias: whether its layers have biases.
        split_bias: splits those of the three projections. Otherwise they are replicated.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    input_gate: Linear
    output_gate: Linear
    value: Linear
    conv: ShortConv
    output: Linear

    def __init__(
        self,
        dim: int,
        kernel_size: int = 3,
        use_bias: bool = False,
        *,
        split_bias: bool = False,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        keys = jax.random.split(key, 5)
        options: dict[str, Any] = {"init_std": init_std, "dtype": dtype}
        self.input_gate, self.output_gate, self.value = (
            Linear(dim, dim, use_bias, split=COLUMN, split_bias=split_bias, **options, key=own)
            for own in keys[:3]
        )
        self.conv = ShortConv(dim, kernel_size, use_bias, **options, key=keys[3])
        self.output = Linear(dim, dim, use_bias, split=ROW, **options, key=keys[4])

    def init_cache(self, capacity: int) -> Tail:
        """An empty cache, whose size does not depend on `capacity`."""
        return self.conv.init_cache(capacity)

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        mask: Bool[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        cache: Tail | None = None,
    ) -> Any:
        """The output for `x`. `mask`, `segment_ids` and `cache` are as in `ShortConv`."""
        x = constrain_sequence(x)
        gated = call_part(self.input_gate, x) * call_part(self.value, x)
        mixed = call_part(self.conv, gated, mask=mask, segment_ids=segment_ids, cache=cache)
        mixed, kept = (mixed, None) if cache is None else mixed
        y = call_part(self.output, call_part(self.output_gate, x) * mixed)
        return y if cache is None else (y, kept)

    @property
    def _cached_parts(self) -> list[Any]:
        return [self.conv]

    @property
    def _per_token_parts(self) -> list[Any]:
        return [self.input_gate, self.output_gate, self.value, self.output]
