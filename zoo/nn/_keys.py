"""Random keys that may be absent."""

import jax
from jaxtyping import PRNGKeyArray


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
