"""What a model expects of its images."""

import dataclasses
import json
import os
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8

from zoo._base import Repository, UsageError, check_count, check_number, interpreting
from zoo.data._images.decoding import MAX_PIXELS
from zoo.data._images.processors import PROCESSOR, read_processor, stored_processor


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """A size to load images at, and the scaling that turns their bytes into a model's input.

    Args:
        height: in pixels.
        width: in pixels.
        channels: 1 for grey, or 3 for RGB.
        mean: is subtracted from the pixels, once they run from 0 to 1. One, or one a channel.
        std: then divides them.
        resize: how a picture gets this size. "fit" scales its largest central part of this shape.
            "crop" scales its short side, and then cuts out the centre. "squash" scales both sides.
        crop_pct: with "crop" or "squash", the share of the scaled side that is kept.
        resample: Pillow's filter: 2 is bilinear, and 3 bicubic.
        max_value: what a byte is divided by first.
        settings: the text of the `preprocessor_config.json` that this came from, kept for export.
    """

    height: int
    width: int
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    _: dataclasses.KW_ONLY
    resize: Literal["fit", "crop", "squash"] = "fit"
    crop_pct: float = 1.0
    resample: int = 3
    max_value: float = 255
    settings: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("height", "width", "channels"):
            check_count(f"An image's {name}", getattr(self, name))
        if self.height * self.width > MAX_PIXELS * self.crop_pct**2 > 0:
            raise UsageError(
                f"An image of {self.height}x{self.width} with crop_pct={self.crop_pct:g} has "
                f"over {MAX_PIXELS:,} pixels. Choose a smaller size, or correct the {PROCESSOR}."
            )
        for value in (*np.ravel(self.mean).tolist(), *np.ravel(self.std).tolist(), self.max_value):
            check_number("Each of mean, std and max_value", value)
        if not np.all(self.std) or not self.max_value:
            raise UsageError("Pixels are divided by std and max_value, so neither can be 0.")
        if self.resample not in range(6):
            raise UsageError(f"resample is {self.resample!r}. Pillow's filters are 0 to 5.")
        if self.resize not in ("fit", "crop", "squash") or not 0 < self.crop_pct <= 1:
            raise UsageError(
                'resize must be "fit", "crop" or "squash", and crop_pct above 0 and at most 1, but '
                f"they are {self.resize!r} and {self.crop_pct}."
            )

    def __call__(
        self, images: UInt8[ArrayLike, "*batch height width channels"]
    ) -> Float[Array, "*batch channels height width"]:
        """Scales `images`, and puts their channels first. Call it in the loss, on the device."""
        x = jnp.asarray(images) / self.max_value
        mean, std = (
            jnp.broadcast_to(jnp.array(values), x.shape) for values in (self.mean, self.std)
        )
        return jnp.moveaxis((x - mean) / std, -1, -3)

    @classmethod
    def from_pretrained(
        cls, name_or_dir: str | os.PathLike[str], revision: str | None = None
    ) -> Self:
        """From a checkpoint's `processor_config.json` or `preprocessor_config.json`.

        Args:
            name_or_dir: a name on the hub, or a folder.
            revision: a branch, tag or commit on the hub.
        """
        stored, repository = stored_processor(Repository(name_or_dir, revision), "image_processor")
        config = repository.json("config.json") if repository.find("config.json") else {}
        with interpreting(f"The {PROCESSOR} of {repository.name}"):
            fields, stored = read_processor(stored, config.get("model_type"))
            return cls(**fields, settings=json.dumps(stored))
