"""What `explain` says of arithmetic and kernels, against counts made by hand."""

import equinox as eqx
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, llama, mesh, tokens
from zoo import nn
from zoo._analysis.hlo import Module
from zoo._analysis.work import kernels


def explain(make, *shape, **sizes):
    trainer = zoo.Trainer(
        lambda m, x, key: (zoo.batched(m)(x) ** 2).sum(), optax.sgd(0.1), mesh(**sizes)
    )
    return zoo.explain(trainer, eqx.filter_eval_shape(make), np.zeros(shape, "f4"))


@pytest.mark.parametrize("groups", [1, 4, 32])
def test_a_padded_convolution_counts_the_taps_that_meet_pixels(groups):
    report = explain(
        lambda: eqx.nn.Conv2d(32, 32, 3, padding=1, groups=groups, key=KEY), 2, 32, 4, 4
    )
    forward = 2 * 2 * 32 * (32 // groups) * (2 + 3 + 3 + 2) ** 2
    assert report.flops == report.device_flops == 2 * forward
    assert report.advice == []


def test_on_one_device_the_two_counts_agree():
    config = zoo.models.CNNConfig(image_size=8, channels=(16, 16), hidden_size=8)
    report = explain(lambda: zoo.models.CNN(config, key=KEY), 2, 1, 8, 8)
    assert report.flops == pytest.approx(report.device_flops, rel=0.01)


@pytest.mark.slow
def test_each_layers_kernel_is_named():
    trainer = zoo.Trainer(zoo.losses.language_modeling, optax.sgd(0.1), mesh())
    model = eqx.filter_eval_shape(llama, "Mixtral", num_experts=4)
    report = zoo.explain(trainer, model, {"tokens": tokens(2, 16)})
    assert report.kernels == {
        "blocks.layers.attention": "whole scores, in bands",
        "blocks.layers.feed_forward": "grouped products in tiles",
    }
    assert "grouped products in tiles" in repr(report) and report.advice == []
    assert report.flops == pytest.approx(report.device_flops, rel=0.01)


@pytest.mark.parametrize(
    ("implementation", "products", "blocks"), [(None, 2 + 5, 8), ("splash", 2 + 7, 4)]
)
@pytest.mark.slow
def test_skipped_blocks_are_not_counted(implementation, products, blocks):
    report = explain(
        lambda: nn.Attention(8, 2, causal=True, implementation=implementation, key=KEY),
        *(2, 2048, 8),
        data=2,
    )
    attention = products * 2 * 2 * 2048**2 * 8 * (blocks + 1) / (2 * blocks)
    assert report.flops == pytest.approx(attention, rel=0.02)
    assert report.device_flops == pytest.approx(attention / 2, rel=0.02)


def test_a_refused_kernel_gives_the_portable_form():
    report = explain(lambda: nn.Attention(16, 2, implementation="cudnn", key=KEY), 2, 4, 16)
    assert report.advice[0].startswith(
        "The cudnn kernel was refused, so this report is of the port"
    )
    assert list(report.kernels.values()) == ["whole scores, in bands"]


def test_a_tpus_kernels_cost_what_they_state():
    """Written by hand, in the forms that the TPU compiler is known to give them."""
    module = Module(
        """
%product (a: f32[8,4], b: f32[4,4]) -> f32[8,4] {
  %a = f32[8,4] parameter(0)
  %b = f32[4,4] parameter(1)
  ROOT %c = f32[8,4] convolution(%a, %b), dim_labels=bf_io->bf, metadata={op_name="zoo_flops[32]/r"}
}
ENTRY %main (x: f32[8,4], w: f32[4,4]) -> f32[8,4] {
  %x = f32[8,4] parameter(0)
  %w = f32[4,4] parameter(1)
  %y = f32[8,4] fusion(%x, %w), kind=kOutput, calls=%product
  ROOT %z = f32[8,4] custom-call(%y), TARGET, metadata={op_name="zoo_flops[900]/p"}
}
""".replace("TARGET", 'custom_call_target="tpu_custom_call"')
    )
    assert [kernel.flops for kernel in kernels(module)] == [32, 900]
