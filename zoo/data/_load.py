"""Finding data by name."""

import gzip
from importlib import resources

import numpy as np

from zoo._errors import UsageError
from zoo.data._source import ArraySource, Source


def load(name: str, split: str = "train") -> Source:
    """Examples of the form `{"image": uint8 (height, width, channels), "label": int}`."""
    if name != "mnist" or split not in ("train", "test"):
        raise UsageError(f'There is no split {split!r} of {name!r}. "mnist" has train and test.')
    folder, prefix = resources.files("zoo.data") / "mnist", "t10k" if split == "test" else "train"

    def read(kind: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return ArraySource(image=images, label=read("labels-idx1", 8).astype(np.int32))
