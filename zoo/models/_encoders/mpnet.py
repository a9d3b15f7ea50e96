"""MPNet."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import refuse_fused_attention
from zoo.models._encoders import encoder, roberta


@dataclasses.dataclass(frozen=True, kw_only=True)
class MPNetConfig(encoder.TextEncoderConfig):
    """The sizes of an `MPNet`. The defaults are the base model's, without dropout.

    Args:
        pooler: whether a model that is no classifier keeps the pooler's weights.
    """

    vocab_size: int = 30527
    norm_eps: float = 1e-5
    pooler: bool = True
    pad_id: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_fused_attention(self)


class MPNet(roberta.AbstractRoBERTa):
    """RoBERTa without token types, and with a bias by distance that all its layers share.

    Args:
        config: an `MPNetConfig`.
        key: for the initial values.
    """

    relative_bias: nn.RelativeBias

    def __init__(self, config: MPNetConfig, *, key: PRNGKeyArray):
        c, (k1, k2) = config, jax.random.split(key)
        self._build(c, k1, positions=roberta.position_rows(c), types=None, pooler=c.pooler)
        self.relative_bias = nn.RelativeBias(c.num_heads, init_std=c.init_std, key=k2)

    def _block_options(self, time: int) -> dict[str, Any]:
        return {"score_bias": self.relative_bias(jnp.arange(time), jnp.arange(time))}
