"""Sources of examples, and batches of them."""

from zoo.data._batches import batches
from zoo.data._format import ImageFormat
from zoo.data._images import ImageSource
from zoo.data._load import load, load_splits
from zoo.data._sound import SoundFormat
from zoo.data._text import TextSource, token_windows
from zoo.data._tokenizer import Tokenizer

__all__ = [
    "ImageFormat",
    "ImageSource",
    "SoundFormat",
    "TextSource",
    "Tokenizer",
    "batches",
    "load",
    "load_splits",
    "token_windows",
]
