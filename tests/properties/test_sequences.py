"""Caches, padding and packing change nothing, for any decoder on any mesh."""

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.helpers import assert_close, draws, forward, slow, tokens
from zoo.models._formats.registry import families
from zoo.testing import strategies

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")
DEEPER = ("Gemma4", "GPTOSS", "LFM2", "OLMo3", "Qwen3_5", "Qwen3Next", "SmolLM3")
each_depth = pytest.mark.parametrize("deeper", [False, slow(True)])


def decoders(deeper):
    chosen = [f for f in families() if (f.model.__name__ in DEEPER) == deeper]
    return st.one_of([strategies.families(f) for f in chosen if f.kind == "decoder"])


def model_of(case):
    """In float64 where that is on: many random layers magnify rounding beyond 1e-4."""
    model = eqx.nn.inference_mode(case.model)
    wide = jax.dtypes.canonicalize_dtype(np.float64)
    return jax.tree.map(lambda x: x.astype(wide) if eqx.is_inexact_array(x) else x, model)


@pytest.fixture
def precision(deeper):
    with jax.enable_x64(deeper):
        yield


def placed(case):
    return zoo.shard(model_of(case), case.mesh)


@pytest.mark.ci
@each_depth
@given(st.data(), st.lists(st.integers(1, 5), min_size=2, max_size=3), st.sampled_from([4, 16]))
@draws(5)
def test_cached_decoding_equals_the_full_forward_pass(count, precision, deeper, data, lengths, new):
    case = data.draw(decoders(deeper))
    prompts, lengths = tokens(len(lengths), 5), np.array(lengths)
    found = np.array(zoo.generate(placed(case), prompts, new, np.arange(5) >= 5 - lengths[:, None]))
    texts = np.concatenate([prompts, found], axis=1)
    texts = np.stack([np.roll(text, n - 5) for text, n in zip(texts, lengths, strict=True)])
    logits = np.array(forward(model_of(case), texts))
    for row, n in enumerate(lengths):
        predicted = logits[row, n - 1 : n - 1 + new]
        # The best token, or one within rounding of it.
        assert_close(predicted[np.arange(new), found[row]], predicted.max(-1), atol=1e-4)
    count(case)


@pytest.mark.ci
@each_depth
@given(st.data(), st.integers(1, 6), st.integers(0, 4), st.integers(0, 4))
@draws(5)
def test_padding_and_packing_change_nothing(count, precision, deeper, data, length, before, after):
    case = data.draw(decoders(deeper))
    texts = tokens(2, length)
    first, second = np.array(forward(model_of(case), texts))
    packed = np.pad(texts.ravel(), (before, after), constant_values=7)
    inputs = {
        "mask": np.pad(np.ones(2 * length, bool), (before, after)),
        "segment_ids": np.pad(np.repeat([3, 1], length), (before, after), "edge"),
    }
    batch = {name: np.stack([x, x]) for name, x in inputs.items()}
    found = forward(placed(case), np.stack([packed, packed]), case.mesh, **batch)
    assert_close(np.array(found)[1, inputs["mask"]], np.concatenate([first, second]), atol=1e-4)
    count(case)
