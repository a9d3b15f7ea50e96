"""Continuing prompts: with a cache where a model allows one, and otherwise by calling it."""

from zoo._generation.generating import fulfil, generate
from zoo._generation.request import make_request
from zoo._generation.sampling import Sampling
from zoo._generation.stream import TextStream
