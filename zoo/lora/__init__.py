"""Low-rank adaptation of linear layers."""

from zoo.lora._adapting import apply, merge, trainable, with_tokens, without
from zoo.lora._layers import ADAPTERS, Adapted, AdaptedTokens

# The other names above are for zoo's own packages.
__all__ = ["apply", "merge", "trainable"]
