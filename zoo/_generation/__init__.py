"""Continuing prompts: with a cache where a model allows one, and otherwise by calling it."""

from zoo._generation.decoding import Decoder
from zoo._generation.generating import fulfil, generate
from zoo._generation.request import limits_of, logits_of, make_request
from zoo._generation.sampling import Sampling
from zoo._generation.stream import TextStream
