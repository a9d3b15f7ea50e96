"""An embedding for each layer, as in Gemma 4."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from zoo._base import check_function
from zoo._sharding import COLUMN, ROW, Split, constrain
from zoo.nn._linear import Linear
from zoo.nn._norm import RMSNorm
from zoo.nn._parts import call_part, is_tokenwise
from zoo.nn._vocabulary import Embedding


class LayerEmbeddings(eqx.Module):
    """A small vector for each layer and token: the `layer_inputs` of a `Stack` or a `Series`.

    It is a row of a table, plus a projection of the token's main embedding.

    Args:
        vocab_size: the number of tokens.
        dim: the size of the main embedding.
        num_layers: the number of blocks.
        size: of each vector.
        eps: of the projection's norm.
        init_std: of the normal distribution that the weights are drawn from.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    table: Embedding
    projection: Linear
    norm: RMSNorm
    size: int = eqx.field(static=True)

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        num_layers: int,
        size: int,
        *,
        eps: float = 1e-6,
        init_std: float = 0.02,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        keys, width = jax.random.split(key), num_layers * size
        self.table = Embedding(vocab_size, width, dtype, init_std=init_std, key=keys[0])
        # A row split would make the compiler split the whole residual stream by its features.
        self.projection = Linear(
            dim, width, False, dtype, split=COLUMN, init_std=init_std, key=keys[1]
        )
        self.norm, self.size = RMSNorm(size, eps, dtype), size

    def __call__(
        self, tokens: Int[Array, " time"], embedded: Float[Array, "time dim"]
    ) -> Float[Array, "layers time size"]:
        """For these `tokens`, of which `embedded` is the first block's input."""
        shape = len(tokens), -1, self.size
        own = call_part(self.table, tokens).reshape(shape) * self.size**0.5
        projected = call_part(self.projection, embedded).reshape(shape) * embedded.shape[-1] ** -0.5
        inputs = ((own + call_part(self.norm, projected)) * 0.5**0.5).swapaxes(0, 1)
        return constrain(inputs, Split(None, None, "tensor"))  # as each `LayerInput` takes them


class LayerInput(eqx.Module):
    """`norm(output(activation(gate(x)) * inputs))`, for the `layer_input` of a `Block`.

    Args:
        dim: the width of the residual stream.
        size: that of the layer's own inputs, which `tensor` splits.
        activation: an elementwise function.
        eps: of the norm.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    gate: Linear
    output: Linear
    norm: RMSNorm
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        size: int,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        *,
        eps: float = 1e-6,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_function("activation", activation)
        keys = jax.random.split(key)
        self.gate = Linear(dim, size, False, dtype, split=COLUMN, init_std=init_std, key=keys[0])
        self.output = Linear(size, dim, False, dtype, split=ROW, init_std=init_std, key=keys[1])
        self.norm, self.activation = RMSNorm(dim, eps, dtype), activation

    @property
    def tokenwise(self) -> bool:
        return all(map(is_tokenwise, (self.gate, self.output, self.norm)))

    def __call__(
        self, x: Float[Array, "time dim"], inputs: Float[Array, "time size"]
    ) -> Float[Array, "time dim"]:
        """What is added to the residual stream `x`, given this layer's `inputs`."""
        gated = self.activation(call_part(self.gate, x)) * inputs
        return call_part(self.norm, call_part(self.output, gated))
