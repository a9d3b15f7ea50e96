"""Continuing prompts: with a cache where a model allows one, and otherwise by calling it."""

from zoo._generation.decoding import Decoder
from zoo._generation.generating import generate, transcript_opening
from zoo._generation.request import limits_of, logits_of, make_request
from zoo._generation.scoring import log_probabilities
from zoo._generation.settings import settings_of
from zoo._generation.stream import TextStream
