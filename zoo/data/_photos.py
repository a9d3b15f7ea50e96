"""Decoding and resizing pictures."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from zoo._errors import UsageError

MAX_PIXELS = 80_000_000
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
SUFFIXES |= {".ppm", ".pgm", ".avif"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")


def decode(
    image: Path | bytes | np.ndarray, where: str, size: tuple[int, int] | None, channels: int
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
    if size is not None and picture.size != size[::-1]:
        picture = ImageOps.fit(picture, size[::-1], Image.Resampling.BICUBIC)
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
