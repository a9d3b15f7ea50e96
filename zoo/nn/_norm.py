"""Normalisation. Statistics are computed in float32, whatever the input's precision."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import UsageError
from zoo._kernels import expand_to_rank, saving_only_inputs, widened
from zoo._parallel import BATCH_AXIS, is_mapped
from zoo._sharding import param, statistic_field

T = TypeVar("T")


def _normalise(
    x: Array, dim: int, weight: Array | None, bias: Array | None, eps: float, centre: bool
) -> Array:
    if x.shape[-1:] != (shape := (dim,) if weight is None else weight.shape):
        raise UsageError(
            f"This norm is over a last dimension of {shape[0]}, but got the shape {x.shape}."
        )

    @saving_only_inputs
    def normalise(x: Array, weight: Array | None, bias: Array | None) -> Array:
        y = widened(x)
        y = y - y.mean(-1, keepdims=True) if centre else y
        y = y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + eps)
        y = y if weight is None else y * expand_to_rank(weight, y)
        return (y if bias is None else y + expand_to_rank(bias, y)).astype(x.dtype)

    return normalise(x, weight, bias)


class LayerNorm(eqx.Module):
    """Gives the last dimension mean 0 and variance 1, then scales and shifts it.

    Args:
        dim: its size.
        eps: is added to the variance.
        use_bias: whether to shift.
        dtype: of the weights; by default float32.
        use_weight: whether to scale.
    """

    weight: Float[Array, " dim"] | None = param(ndim=1)
    bias: Float[Array, " dim"] | None = param(ndim=1)
    dim: int = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    tokenwise = True
    _is_elementwise = True

    def __init__(
        self,
        dim: int,
        eps: float = 1e-5,
        use_bias: bool = True,
        dtype: Any = None,
        *,
        use_weight: bool = True,
    ):
        self.weight = jnp.ones(dim, dtype) if use_weight else None
        self.bias = jnp.zeros(dim, dtype) if use_bias else None
        self.dim, self.eps = dim, eps

    def __call__(
        self, x: Float[Array, "*any dim"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any dim"]:
        return _normalise(x, self.dim, self.weight, self.bias, self.eps, centre=True)


class RMSNorm(eqx.Module):
    """Divides the last dimension by its root mean square, then scales it.

    Args:
        dim: its size.
        eps: is added to the mean square.
        dtype: of the weights; by default float32.
        zero_centred: whether the scale is 1 plus the weight, as in Gemma.
        use_weight: whether to scale.
    """

    weight: Float[Array, " dim"] | None = param(ndim=1)
    dim: int = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    zero_centred: bool = eqx.field(static=True, default=False)
    tokenwise = True
    _is_elementwise = True

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        dtype: Any = None,
        *,
        zero_centred: bool = False,
        use_weight: bool = True,
    ):
        initial = jnp.zeros if zero_centred else jnp.ones
        self.weight = initial(dim, dtype) if use_weight else None
        self.dim, self.eps, self.zero_centred = dim, eps, zero_centred

    def __call__(
        self, x: Float[Array, "*any dim"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any dim"]:
        scale = self.weight
        if scale is not None and self.zero_centred:
            scale = 1 + widened(scale)
        return _normalise(x, self.dim, scale, None, self.eps, centre=False)


class BatchNorm(eqx.nn.StatefulLayer):
    """Normalises each channel of `(channels, ...)` over the global batch, on any mesh.

    Args:
        channels: the size of the first dimension.
        eps: is added to the variance.
        momentum: the weight of a batch's statistics in the running ones.
        dtype: of the scale and the bias. The statistics stay in float32.
    """

    weight: Float[Array, " channels"] = param(ndim=1)
    bias: Float[Array, " channels"] = param(ndim=1)
    mean: Float[Array, " channels"] = statistic_field()
    variance: Float[Array, " channels"] = statistic_field()
    index: eqx.nn.StateIndex
    inference: bool
    eps: float = eqx.field(static=True)
    momentum: float = eqx.field(static=True)
    _is_elementwise = True

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1, dtype: Any = None):
        self.weight, self.bias = jnp.ones(channels, dtype), jnp.zeros(channels, dtype)
        self.mean, self.variance = jnp.zeros(channels), jnp.ones(channels)
        self.index = eqx.nn.StateIndex((jnp.zeros(channels), jnp.ones(channels)))
        self.inference, self.eps, self.momentum = False, eps, momentum

    def __call__(
        self,
        x: Float[Array, "channels *space"],
        state: eqx.nn.State | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Normalises one example.

        Args:
            x: the example, channels first.
            state: from `eqx.nn.State(model)`. With it, training uses the batch's statistics and
                updates the running ones. Without it, the stored `mean` and `variance` are used.
            key: unused.

        Returns:
            The output; with a `state`, that and the new state.
        """
        # Without a state, eqx.nn.Sequential passes a placeholder and expects it back.
        space, y = tuple(range(1, x.ndim)), widened(x)
        mean, variance = (
            state.get(self.index) if isinstance(state, eqx.nn.State) else (self.mean, self.variance)
        )
        if isinstance(state, eqx.nn.State) and not self.inference:
            if not is_mapped():
                raise UsageError(
                    "In training, BatchNorm needs the batch: call the model through zoo.batched, "
                    'or jax.vmap(..., axis_name="batch"). Otherwise use eqx.nn.inference_mode.'
                )
            running = mean, variance
            mean = jax.lax.pmean(y.mean(space), BATCH_AXIS)
            deviation = y - jnp.expand_dims(mean, space)
            variance = jax.lax.pmean((deviation * deviation).mean(space), BATCH_AXIS)
            running = jax.tree.map(
                lambda old, new: old + self.momentum * (new.astype(old.dtype) - old),
                running,
                jax.lax.stop_gradient((mean, variance)),
            )
            state = state.set(self.index, running)
        scale = self.weight * jax.lax.rsqrt(variance + self.eps)
        mean, scale, bias = (jnp.expand_dims(a, space) for a in (mean, scale, self.bias))
        y = ((y - mean) * scale + bias).astype(x.dtype)
        return y if state is None else (y, state)


def _is_norm(x: Any) -> bool:
    return isinstance(x, BatchNorm)


def store_statistics(model: T, state: eqx.nn.State | None = None) -> T:
    """The model with each `BatchNorm`'s running statistics from `state` as its stored ones.

    The `Trainer` does this in every step. Afterwards, `eqx.nn.State(model)` starts from them too.

    Args:
        model: any model.
        state: its state. Without one, the stored statistics stay as they are.
    """

    def store(norm: Any) -> Any:
        if not _is_norm(norm):
            return norm
        statistics = (norm.mean, norm.variance) if state is None else state.get(norm.index)
        norm = eqx.tree_at(lambda n: (n.mean, n.variance), norm, statistics)
        if not isinstance(norm.index.init, tuple):  # make_with_state has removed it
            return norm
        return eqx.tree_at(lambda n: n.index.init, norm, jax.tree.map(jnp.copy, statistics))

    return jax.tree.map(store, model, is_leaf=_is_norm)


def name_statistics(model: T, prefix: str) -> T:
    """Names each state by its path, so that two models built alike have equal structures."""

    def name(path: Any, index: Any) -> Any:
        if isinstance(index, eqx.nn.StateIndex):
            index = eqx.nn.StateIndex(index.init)
            object.__setattr__(index, "marker", prefix + jax.tree_util.keystr(path))
        return index

    return jax.tree.map_with_path(name, model, is_leaf=lambda x: isinstance(x, eqx.nn.StateIndex))
