"""Paths and URLs."""

import jax
import pytest

import zoo


@pytest.mark.slow
def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = zoo.models.GPT2Config(
        vocab_size=8, hidden_size=8, num_layers=1, num_heads=1, max_length=4
    )
    with pytest.raises(Exception, match="nosuchscheme"):
        zoo.save_pretrained(
            zoo.models.GPT2(config, key=jax.random.key(0)), "nosuchscheme://bucket/model"
        )
    assert not list(tmp_path.iterdir())
