"""What a model expects of its images."""

import dataclasses
import os
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, UInt8

from zoo._hub import Repository


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """A size to load images at, and the scaling that turns their bytes into a model's input.

    Args:
        height: in pixels.
        width: in pixels.
        channels: 1 for grey, or 3 for RGB.
        mean: is subtracted from the pixels, once they run from 0 to 1. One, or one a channel.
        std: then divides them.
    """

    height: int
    width: int
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __call__(
        self, images: UInt8[ArrayLike, "*batch height width channels"]
    ) -> Float[Array, "*batch channels height width"]:
        """Scales `images`, and puts their channels first. Call it in the loss, on the device."""
        x = jnp.asarray(images) / 255
        mean, std = (
            jnp.broadcast_to(jnp.array(values), x.shape) for values in (self.mean, self.std)
        )
        return jnp.moveaxis((x - mean) / std, -1, -3)

    @classmethod
    def from_pretrained(
        cls, name_or_dir: str | os.PathLike[str], revision: str | None = None
    ) -> Self:
        """From a checkpoint's `preprocessor_config.json`.

        Args:
            name_or_dir: a name on the hub, or a folder.
            revision: a branch, tag or commit on the hub.
        """
        stored = Repository(name_or_dir, revision).json("preprocessor_config.json")
        size = stored.get("crop_size") or stored.get("size", 224)
        if not isinstance(size, dict):
            size = {"shortest_edge": size}
        height, width = (size.get(side) or size["shortest_edge"] for side in ("height", "width"))
        mean, std = (tuple(stored.get(f"image_{name}", [0.5] * 3)) for name in ("mean", "std"))
        scaling = (mean, std) if stored.get("do_normalize", True) else ()
        return cls(height, width, len(mean), *scaling)
