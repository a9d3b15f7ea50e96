"""Qwen3-Next."""

from zoo.models._decoders.qwen3_5 import Qwen3_5


class Qwen3Next(Qwen3_5):
    """The mathematics of `Qwen3_5`, from checkpoints that fuse more of its projections.

    Args:
        config: a `Qwen3_5Config`.
        key: for the initial values.
    """
