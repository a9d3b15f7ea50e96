"""Sources of examples, and batches of them."""

from zoo.data._batches import batches
from zoo.data._conversations import Conversations, conversations
from zoo.data._format import ImageFormat
from zoo.data._images import ImageSource
from zoo.data._labelled import LabelledTexts, TextFormat, labelled_texts
from zoo.data._load import load, load_splits
from zoo.data._rows import RowSource, rows
from zoo.data._sound import SoundFormat
from zoo.data._text import TextSource, token_windows
from zoo.data._tokenizer import Tokenizer

__all__ = [
    "Conversations",
    "ImageFormat",
    "ImageSource",
    "LabelledTexts",
    "RowSource",
    "SoundFormat",
    "TextFormat",
    "TextSource",
    "Tokenizer",
    "batches",
    "conversations",
    "labelled_texts",
    "load",
    "load_splits",
    "rows",
    "token_windows",
]
