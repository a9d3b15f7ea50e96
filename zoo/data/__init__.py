"""Sources of examples, and batches of them."""

from zoo.data._batches import Batches, batches
from zoo.data._files import files_under
from zoo.data._find import find_splits
from zoo.data._former import reading_of_format
from zoo.data._images.folders import Photos, photos_in
from zoo.data._images.format import ImageFormat
from zoo.data._images.processors import PROCESSOR, write_processor
from zoo.data._images.source import ImageSource
from zoo.data._load import load, load_splits, open_source
from zoo.data._padded import Padded, padded
from zoo.data._recordings import Recording, Transcripts, recordings_in, transcripts
from zoo.data._sound import SoundFormat
from zoo.data._source import AbstractSource, WithFields, fingerprint_of
from zoo.data._tables.formats import is_table
from zoo.data._tables.labelled_texts import LabelledTexts, TextFormat, labelled_texts
from zoo.data._tables.row import Row
from zoo.data._tables.rows import RowSource, rows
from zoo.data._text.answers import end_of_answer
from zoo.data._text.choices import has_choices, question_in
from zoo.data._text.conversations import Conversations, conversations
from zoo.data._text.embedding_format import EMBEDDING_FILES, EmbeddingFormat
from zoo.data._text.packed import PackedTexts, packed_in_batches
from zoo.data._text.pairs import TextPairs, text_pairs
from zoo.data._text.passages import TextSource
from zoo.data._text.preferences import Preferences, preferences
from zoo.data._text.retrieval import QueryPairs, query_pairs
from zoo.data._text.spellings import point_out
from zoo.data._text.tags import TaggedWords, tagged_words, tags_in
from zoo.data._text.tokenizer import Tokenizer
from zoo.data._text.transcripts import opening_of, writes_transcripts
from zoo.data._text.windows import Windows, token_windows
from zoo.data._text.words import Word, Words

# The other names above are for zoo's own packages.
__all__ = [
    "Conversations",
    "EmbeddingFormat",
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
    "preferences",
    "query_pairs",
    "rows",
    "tagged_words",
    "tags_in",
    "text_pairs",
    "token_windows",
    "transcripts",
]
