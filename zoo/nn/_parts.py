"""Calling the parts of a layer, whoever wrote them, and what they may declare."""

from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import UsageError, declares, defining_class, needs, takes

_OFFERED = ("key", "positions", "lent", "layer_inputs")  # a part need have no use for these


@runtime_checkable
class HasAuxiliaryLoss(Protocol):
    """A layer that adds a term to the loss, as `MixtureOfExperts` does for balancing.

    Any layer that defines `with_loss` is one. `Block`, `Stack` and the language models pass the
    term on. If a subclass overrides only `__call__`, the output comes from that.
    """

    def with_loss(self, x: Float[Array, "time dim"], **options: Any) -> tuple[Array, Array]:
        """What `__call__` gives, and a scalar loss.

        Args:
            x: one sequence.
            options: those of `__call__`, such as `mask` and `key`.
        """
        ...


def is_tokenwise(part: Any) -> bool:
    """Whether a part computes each token's output from that token alone, with no side effects.

    A class says so with the attribute `tokenwise`. Such a part may be computed again in the
    backward pass, and may be given one new token at a time in generation.
    """
    if part is None:
        return True
    if (rank := _stock_rank(part)) is not None:
        return rank <= 1
    return declares(part, "tokenwise") and bool(part.tokenwise)


def call_part(part: Any, x: Array, *, key: PRNGKeyArray | None = None, **options: Any) -> Any:
    """`part(x)`, with the options that are not None, and a key if it takes one.

    A stock Equinox layer that takes one vector is mapped over the leading dimensions of `x`.
    """
    rank = _stock_rank(part)
    if rank is None or jnp.ndim(x) <= rank:
        return part(x, **_arguments(part, part, key, options))
    keys = None if key is None else jax.random.split(key, len(x))
    return jax.vmap(lambda x, key: call_part(part, x, key=key))(x, keys)


def call_optional(part: Any, x: Array) -> Array:
    return x if part is None else call_part(part, x)


def call_with_loss(
    part: Any, x: Array, *, key: PRNGKeyArray | None = None, **options: Any
) -> tuple[Array, Array]:
    """The part's output, and its auxiliary loss or 0."""
    if not isinstance(part, HasAuxiliaryLoss):
        return call_part(part, x, key=key, **options), jnp.zeros(())
    y, loss = part.with_loss(x, **_arguments(part, part.with_loss, key, options))
    if not declares(part, "with_loss"):
        y = call_part(part, x, key=key, **options)
    return y, loss


def _arguments(part: Any, method: Any, key: PRNGKeyArray | None, options: Any) -> dict[str, Any]:
    arguments = {}
    for name, value in {**options, "key": key}.items():
        if takes(method, name):
            if value is not None or needs(method, name):
                arguments[name] = value
        elif value is not None and name not in _OFFERED:
            raise UsageError(
                f"{type(part).__name__} takes no `{name}`, so the one given would be ignored. "
                f"Give it the keyword argument {name}, or leave that input out."
            )
    return arguments


def _stock_rank(part: Any) -> int | None:
    """The rank of the input of a stock Equinox layer that takes only one; else None."""
    if isinstance(part, eqx.nn.Sequential):  # as its first layer that cares
        ranks = (_stock_rank(layer) for layer in part.layers)
        return next((rank for rank in ranks if rank is not None), None)
    if isinstance(part, eqx.nn.WeightNorm):
        return _stock_rank(part.layer)
    stock: type
    shape: tuple[int, ...]
    if isinstance(part, eqx.nn.Embedding):
        stock, shape = eqx.nn.Embedding, ()
    elif isinstance(part, eqx.nn.Linear | eqx.nn.MLP):
        first = part if isinstance(part, eqx.nn.Linear) else part.layers[0]
        stock = eqx.nn.Linear if first is part else eqx.nn.MLP
        shape = (1 if first.in_features == "scalar" else first.in_features,)
    elif isinstance(part, eqx.nn.LayerNorm | eqx.nn.RMSNorm):
        stock = eqx.nn.LayerNorm if isinstance(part, eqx.nn.LayerNorm) else eqx.nn.RMSNorm
        shape = part.shape
    else:
        return None
    # A subclass may have been written to take whole sequences.
    overridden = defining_class(type(part), "__call__") is not stock
    return None if overridden and not _accepts(part, shape) else len(shape)


def _accepts(part: Any, shape: tuple[int, ...]) -> bool:
    try:
        blank = jax.ShapeDtypeStruct(shape, jnp.float32 if shape else jnp.int32)
        jax.eval_shape(lambda x: part(x, **_arguments(part, part, jax.random.key(0), {})), blank)
    except Exception:  # the user's code may raise anything
        return False
    return True


def check_takes_sequences(part: Any, x: Float[Array, "time dim"]) -> None:
    """With as many tokens as features, a layer written for one vector would mix the tokens."""
    time, dim = x.shape[0], x.shape[-1]
    if time != dim or is_tokenwise(part) or isinstance(part, HasAuxiliaryLoss):
        return
    if _accepts(part, (dim,)) and not _accepts(part, (time + 1, dim)):
        raise UsageError(
            f"{type(part).__name__} takes one vector, but is given a sequence of shape {x.shape}. "
            "Map over the tokens in its __call__, with jax.vmap."
        )
