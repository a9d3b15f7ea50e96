"""Giving a classifier other classes."""

import equinox as eqx
import numpy as np
import pytest

import zoo
from tests.helpers import (
    KEY,
    on_random_weights,
)


@pytest.mark.slow
def test_a_new_head_keeps_annotations():
    config = zoo.models.ViTConfig(
        hidden_size=16, num_layers=1, num_heads=2, intermediate_size=32, image_size=8, patch_size=4
    )
    model = zoo.annotate(zoo.models.ViT(config, key=KEY), {"**.up.weight": zoo.REPLICATED})
    splits = zoo.splits_of(zoo.models.with_classes(model, ["a", "b"], key=KEY))
    assert splits["blocks.layers.feed_forward.up.weight"] == zoo.REPLICATED


def test_a_new_head_keeps_its_own_annotation_and_replaced_layers():
    config = zoo.models.ResNetConfig(stem_size=4, hidden_sizes=(8,), depths=(1,))
    model = zoo.annotate(
        on_random_weights(lambda: zoo.models.ResNet(config, key=KEY)), {"head.weight": zoo.COLUMN}
    )
    model = eqx.tree_at(lambda m: m.stem.convolution, model, eqx.nn.Conv2d(3, 4, 1, key=KEY))
    new = zoo.models.with_classes(model, "ab", key=KEY)
    assert zoo.splits_of(new)["head.weight"] == zoo.COLUMN and new.head.weight.shape == (2, 8)
    assert eqx.tree_equal(new.stem, model.stem) and model.config.num_classes == 1000


def test_a_head_is_kept_only_on_request_and_for_the_same_labels():
    config = zoo.models.ResNetConfig(
        stem_size=4, hidden_sizes=(8,), depths=(1,), num_classes=2, labels=("a", "b")
    )
    model = on_random_weights(lambda: zoo.models.ResNet(config, key=KEY))
    kept = zoo.models.with_classes(model, "ab", keep_head=True, key=KEY)
    assert (kept.head.weight == model.head.weight).all()
    for labels, keep_head in (("ab", False), ("ba", True)):
        new = zoo.models.with_classes(model, labels, keep_head=keep_head, key=KEY)
        assert new.head.weight.all() and (new.head.weight != model.head.weight).all()


def test_a_head_starts_as_in_transformers_and_may_label_tokens(tmp_path):
    config = zoo.models.BERTConfig(
        vocab_size=20, hidden_size=64, num_layers=1, num_heads=2, intermediate_size=8
    )
    zoo.save_pretrained(on_random_weights(lambda: zoo.models.BERT(config, key=KEY)), tmp_path)
    base = zoo.from_pretrained(tmp_path, classify="tokens")
    tagger = zoo.models.with_classes(base, "abcdefgh", bias=3.0, key=KEY)
    assert tagger.head.weight.std() == pytest.approx(0.02, rel=0.15)
    assert (tagger.head.bias == 3).all()
    assert eqx.filter_eval_shape(tagger, np.arange(7), key=KEY).shape == (7, 8)
