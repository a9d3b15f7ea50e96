"""Asking for a vendor's kernel."""

import equinox as eqx
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, TINY, assert_close, assert_equal, cli, forward, recorded
from zoo import nn


@pytest.mark.slow
def test_splash_matches_transformers_and_a_cache_does_without_it():
    inputs, options, record = recorded(TINY / "mistral/io.npz")
    model = zoo.from_pretrained(TINY / "mistral", implementation="splash")
    kept = options["mask"]
    assert_close(
        np.array(forward(model, inputs, **options))[kept], record["outputs"][kept], atol=2e-5
    )
    assert_equal(zoo.generate(model, inputs, 4), record["generated"][:, :4])


@pytest.mark.parametrize(
    ("implementation", "options", "message"),
    [
        ("splash", {"dtype": "float16"}, "cannot compute in float16"),
        ("splash", {"dropout": 0.1}, "cannot drop attention probabilities"),
        ("cudnn", {}, "cannot compute in float32"),
        ("cudnn", {"dtype": "bfloat16", "head_size": 6}, "the head size 6"),
        ("cudnn", {"dtype": "bfloat16", "soft_cap": 30.0}, "cannot apply a soft_cap"),
        ("cudnn", {"dtype": "bfloat16"}, "needs an NVIDIA GPU"),
        ("flash", {}, "implementation is 'flash'. Choose"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused_by_name(implementation, options, message):
    def run():
        layer = nn.Attention(16, 2, implementation=implementation, **options, key=KEY)
        return layer(np.ones((4, 16), "f4"), key=KEY)

    with pytest.raises(zoo.UsageError, match=message):
        eqx.filter_eval_shape(run)


@pytest.mark.slow
def test_the_flag_of_a_recipe(tmp_path):
    (text := tmp_path / "text.txt").write_text("abcdefgh" * 100)
    flags = ["--layers", 1, "--width", 8, "--context", 8, "--implementation", "splash"]
    assert "splash, interpreted" in cli("explain", "text", "--data", text, *flags)
