"""Merging, exporting and loading keep what was learned, and what needs float32."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, TINY, forward, slow, tokens

TOKENS = tokens(1, 8)


def tuned(name):
    """A faint tuning of one of the weights that GPT-2's checkpoint fuses."""
    base = zoo.from_pretrained(TINY / name, dtype=jnp.bfloat16)
    model = zoo.lora.apply(base, "**.query", 4, tokens=[int(TOKENS[0, 0])], key=KEY)
    change = lambda x, on: x + 3e-4 * jax.random.normal(KEY, x.shape) if on else x  # noqa: E731
    return base, jax.tree.map(change, model, zoo.lora.trainable(model))


def in_float32(model):
    wide = jax.tree.map(lambda x: x.astype("f4") if eqx.is_inexact_array(x) else x, model)
    return np.asarray(forward(wide, TOKENS))


@pytest.mark.ci
@pytest.mark.parametrize("name", ["gpt2", slow("llama")])
def test_merging_and_exporting_keep_a_faint_tuning(name, tmp_path):
    base, model = tuned(name)
    zoo.save_pretrained(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["torch_dtype"] == "float32"
    expected, merged = in_float32(model), zoo.lora.merge(model)
    learned = np.linalg.norm(expected - in_float32(base))
    for found in (merged, zoo.from_pretrained(tmp_path)):
        assert np.linalg.norm(in_float32(found) - expected) < 0.02 * learned
    assert merged.blocks.layers.attention.key.weight.dtype == jnp.bfloat16
    assert zoo.generate(merged, TOKENS, 2).shape == (1, 2)
    with pytest.warns(UserWarning, match=r"In bfloat16, \d+% of the changed weights go back"):
        zoo.save_pretrained(model, tmp_path, dtype="bfloat16")


def test_t5_in_float16_keeps_its_large_outputs(tmp_path):
    def large(model):
        layer = model.encoder.layers.feed_forward
        return layer.up.weight, layer.down.weight

    model = eqx.tree_at(large, zoo.from_pretrained(TINY / "t5"), replace_fn=lambda x: 500 * x)
    zoo.save_pretrained(model, tmp_path)
    narrow = zoo.from_pretrained(tmp_path, dtype=jnp.float16)
    assert [x.dtype for x in large(narrow)] == [jnp.float16, jnp.float32]
    found, expected = (forward(x, TOKENS, decoder_tokens=TOKENS) for x in (narrow, model))
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_deepseeks_router_is_read_in_float32():
    model = eqx.filter_eval_shape(zoo.from_pretrained, TINY / "deepseek_v3", dtype=jnp.bfloat16)
    experts = model.blocks.parts[1].layers.feed_forward
    assert (experts.router.weight.dtype, experts.up.dtype) == (jnp.float32, jnp.bfloat16)
