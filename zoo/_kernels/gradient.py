"""A hand-written gradient that leaves forward mode and higher derivatives working.

`jax.custom_vjp` forbids forward mode. Here a function's tangent is a primitive: computed, it is
what JAX derives from the function; transposed, it is the hand-written gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching
from jaxtyping import Array, PyTree

from zoo._kernels.primitives import new_primitive


def with_gradient(
    forward: Callable[..., tuple[Array, PyTree]],
    backward: Callable[..., Sequence[Array]],
    inputs: tuple[Array, ...],
    constants: tuple[PyTree, ...] = (),
) -> Array:
    """The output of `forward`, which must have the rank and dtype of the first input.

    Args:
        forward: `forward(*inputs, *constants)` gives the output, and what to save.
        backward: `backward(*inputs, *constants, saved, d_output)` gives each input's gradient.
        inputs: the arrays to differentiate by.
        constants: trees of integer arrays.
    """

    @jax.custom_jvp
    def output(inputs: tuple[Array, ...], constants: tuple[PyTree, ...]) -> Array:
        return forward(*inputs, *constants)[0]

    @output.defjvp
    def output_and_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
        out, saved = forward(*primals[0], *primals[1])
        known, structure = jax.tree.flatten((*primals, saved))
        count = len(known)

        def push(*operands: Array) -> Array:
            inputs, constants, _ = jax.tree.unflatten(structure, operands[:count])
            return jax.jvp(lambda *x: forward(*x, *constants)[0], inputs, operands[count:])[1]

        def pull(*operands: Array) -> Sequence[Array]:
            inputs, constants, saved = jax.tree.unflatten(structure, operands[:count])
            return backward(*inputs, *constants, saved, operands[count])

        return out, _tangent().bind(
            *known, *tangents[0], function=push, pull=pull, known=count, shape=out.shape
        )

    return output(inputs, constants)


def _shape(*avals: Any, known: int, shape: tuple[int, ...], **_: Any) -> Any:
    return avals[known].update(shape=shape)


def _batch(
    operands: Any, dims: Any, *, function: Any, pull: Any, known: int, shape: tuple[int, ...]
) -> tuple[Array, int]:
    """Every tangent gets the batch's dimension. The known operands keep what they have."""
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    tangents = [
        jnp.broadcast_to(x, (size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands[known:], dims[known:], strict=True)
    ]
    out = _tangent().bind(
        *operands[:known],
        *tangents,
        function=jax.vmap(function, (*dims[:known], *[0] * len(tangents))),
        pull=jax.vmap(pull, (*dims[:known], 0)),
        known=known,
        shape=(size, *shape),
    )
    return out, 0


def _transpose(cotangent: Any, *operands: Any, pull: Any, known: int, **_: Any) -> list[Any]:
    gradients = pull(*operands[:known], ad.instantiate_zeros(cotangent))
    return [None] * known + [
        gradient if ad.is_undefined_primal(tangent) else None
        for gradient, tangent in zip(gradients, operands[known:], strict=True)
    ]


@functools.cache
def _tangent() -> core.Primitive:
    primitive = new_primitive("zoo_tangent")
    primitive.def_abstract_eval(_shape)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_transposes[primitive] = _transpose
    return primitive
