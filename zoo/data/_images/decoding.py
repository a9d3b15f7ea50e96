"""Decoding and resizing pictures."""

import io
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from zoo._base import UsageError

MAX_PIXELS = 80_000_000
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
SUFFIXES |= {".ppm", ".pgm", ".avif"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")


class Resizing(NamedTuple):
    """As `ImageFormat` describes it."""

    resize: Literal["fit", "crop", "squash"] = "fit"
    crop_pct: float = 1.0
    resample: int = 3


def _resized(picture: Any, size: tuple[int, int], how: Resizing) -> Any:
    from PIL import ImageOps

    height, width = size
    if how.resize == "fit":
        return (
            picture
            if picture.size == (width, height)
            else ImageOps.fit(picture, (width, height), how.resample)
        )
    if how.resize == "squash":
        rows, columns = round(height / how.crop_pct), round(width / how.crop_pct)
    else:  # rounded as in transformers
        short, side = min(picture.size), round(max(size) / how.crop_pct)
        rows, columns = int(side * picture.height / short), int(side * picture.width / short)
    top, left = (rows - height) // 2, (columns - width) // 2
    scaled = picture.resize((columns, rows), how.resample)
    return scaled.crop((left, top, left + width, top + height))


def decode(
    image: Path | bytes | np.ndarray,
    where: str,
    size: tuple[int, int] | None,
    channels: int,
    resizing: Resizing,
) -> np.ndarray:
    """Upright bytes of shape (height, width, channels); if `size`, scaled and cropped to it."""
    from PIL import Image, ImageOps

    try:
        if isinstance(image, np.ndarray):
            picture = _flattened(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image))
        else:
            file = io.BytesIO(image) if isinstance(image, bytes) else image
            Image.init()
            with Image.open(file, formats=[f for f in _FORMATS if f in Image.OPEN]) as opened:
                if opened.width * opened.height > MAX_PIXELS:  # only the header has been read
                    raise Image.DecompressionBombError
                picture = _flattened(ImageOps.exif_transpose(opened))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UsageError(
            f"{where} is past the limit of {MAX_PIXELS:,} pixels. Shrink it."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UsageError(
            f"{where} is not a readable image ({error}). Remove or replace it."
        ) from error
    picture = picture.convert("L" if channels == 1 else "RGB")
    if size is not None:
        picture = _resized(picture, size, resizing)
    return np.asarray(picture).reshape(picture.height, picture.width, channels)


def _flattened(picture: Any) -> Any:
    """Eight bits a channel, with anything transparent laid over white."""
    from PIL import Image

    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if picture.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling
        return Image.fromarray(np.rint(np.asarray(picture).clip(0, 65535) / 257).astype(np.uint8))
    if picture.has_transparency_data:
        return Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    return picture
