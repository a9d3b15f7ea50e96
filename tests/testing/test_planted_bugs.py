"""The checks must fail on models that are wrong only when sharded."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import zoo
from tests.helpers import KEY, examples, loss_fn, mesh, mlp, random_model, script
from zoo._kernels import convolution
from zoo.testing import assert_same_outputs, assert_same_training, strategies

BATCH = examples()
MESHES = [mesh(data=2), mesh(data=2, tensor=2)]


def tensor_size():
    return jax.sharding.get_abstract_mesh().shape["tensor"]


class ByHand(eqx.Module):
    weight: jax.Array = zoo.param(zoo.ROW)
    bug: str | None = None

    def __call__(self, x):
        def local(weight, x):
            return weight @ x if self.bug == "no psum" else jax.lax.psum(weight @ x, "tensor")

        weight = self.weight
        if self.bug == "gradient":
            weight = weight * tensor_size() - jax.lax.stop_gradient(weight * (tensor_size() - 1))
        specs = (P(None, "tensor"), P("tensor"))
        y = jax.shard_map(local, in_specs=specs, out_specs=P(), check_vma=self.bug != "no psum")(
            weight, x
        )
        return y * jnp.nan if self.bug == "nan" else y


def by_hand(bug=None):
    return ByHand(jax.random.normal(KEY, (4, 12)), bug)


@pytest.mark.slow
def test_a_correct_shard_map_passes():
    assert_same_outputs(by_hand(), BATCH["x"], meshes=MESHES)
    found = assert_same_training(by_hand(), loss_fn, BATCH, MESHES)
    assert {d.kind for d in found} == {
        "loss",
        "gradient of",
        "update of",
        "weight",
        "optimizer state",
    }


@pytest.mark.slow
def test_a_missing_psum():
    with pytest.raises(AssertionError, match="mesh data=2,tensor=2, the output differs"):
        assert_same_outputs(by_hand("no psum"), BATCH["x"], meshes=MESHES)
    with pytest.raises(AssertionError, match="tensor=2 at step 1, the loss differs"):
        assert_same_training(by_hand("no psum"), loss_fn, BATCH, MESHES)


@pytest.mark.slow
def test_a_wrong_gradient_under_right_outputs():
    assert_same_outputs(by_hand("gradient"), BATCH["x"], meshes=MESHES)
    with pytest.raises(AssertionError, match="tensor=2 at step 1, the gradient of weight differs"):
        assert_same_training(by_hand("gradient"), loss_fn, BATCH, MESHES)


@pytest.mark.slow
def test_a_wrong_optimizer_step():
    optimizer = optax.stateless(lambda g, _: optax.tree.scale(-0.01 * tensor_size(), g))
    with pytest.raises(AssertionError, match=r"the update of layers\.0\.weight differs"):
        assert_same_training(mlp(), loss_fn, BATCH, MESHES, optimizer)


def test_nan_on_both_sides_fails():
    with pytest.raises(AssertionError, match="NaN"):
        assert_same_outputs(by_hand("nan"), BATCH["x"], meshes=MESHES)
    with pytest.raises(AssertionError, match="NaN"):
        assert_same_training(by_hand("nan"), loss_fn, BATCH, MESHES)


@pytest.mark.slow
def test_a_weight_that_could_be_split_and_is_not(monkeypatch):
    monkeypatch.setattr("zoo._sharding.layouts.to_spec", lambda _: P())
    with pytest.raises(AssertionError, match=r"layers\.0\.weight .* not split as it could be"):
        assert_same_training(mlp(), loss_fn, BATCH, MESHES)
    with pytest.raises(AssertionError, match="not split as it could be"):
        assert_same_outputs(mlp(), BATCH["x"], meshes=MESHES)


def test_a_forgotten_annotation():
    assert_same_outputs(mlp(), BATCH["x"], meshes=MESHES, must_split=["layers.1.weight"])
    with pytest.raises(AssertionError, match=r"layers\.2\.weight .* not split as it must be"):
        assert_same_outputs(mlp(), BATCH["x"], meshes=MESHES, must_split=["**.weight"])


def test_the_default_meshes_cover_each_axis():
    found = assert_same_outputs(eqx.nn.MLP(12, 4, 8, 1, key=KEY), BATCH["x"])
    assert {"data=8", "fsdp=4", "tensor=4", "data=2,tensor=3"} <= {d.mesh for d in found}


@pytest.mark.slow
def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(ValueError, match="nothing would be checked"):
        assert_same_outputs(mlp(), BATCH["x"], meshes=[])
    source = """
import numpy, zoo
try:
    zoo.testing.assert_same_outputs(lambda x: x, numpy.ones(2))
except ValueError as error:
    print(error)
"""
    assert "use_cpu_devices(8)" in script(source)


@pytest.mark.parametrize(
    ("kernel", "subject"),
    [
        ("convolve_on_cpus", "data=2"),
        ("with_channels_last", "data=2.*with the accelerator kernels"),
    ],
)
def test_a_kernel_that_is_wrong_on_every_mesh(monkeypatch, kernel, subject):
    monkeypatch.setattr(convolution, kernel, lambda *x: 1.01 * convolution._reference(*x))
    layer, x = zoo.nn.Conv2d(3, 2, 2, key=KEY), BATCH["x"].reshape(16, 3, 2, 2)
    with pytest.raises(AssertionError, match=f"{subject}, the output differs"):
        assert_same_outputs(lambda x: layer(x), x, meshes=MESHES[0])
    with pytest.raises(AssertionError, match=f"{subject}.*, the loss differs"):
        assert_same_training(layer, lambda m, x, key: zoo.batched(m)(x).sum(), x, MESHES[0])


@pytest.mark.slow
def test_a_resnet_that_magnifies_half_precision_passes():
    config = zoo.models.ResNetConfig(
        num_classes=3, stem_size=12, hidden_sizes=(48,), depths=(3,), block="bottleneck"
    )
    model = random_model(zoo.models.ResNet, config)
    batch = {"x": np.random.default_rng(0).standard_normal((2, 3, 16, 16), "f4")}
    arguments = model, strategies.loss_fn, batch, mesh(data=2, tensor=3)
    options = {"model_state": eqx.nn.State(model), "steps": 1, "kernels": ["cpu"]}
    assert zoo.testing.assert_same_training(*arguments, **options, compute_dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", None])
def test_a_fault_is_not_put_down_to_rounding(dtype):
    def loss(model, x, key):
        factor = 2.0 if jax.sharding.get_abstract_mesh().size > 1 else 1.0
        y = jax.vmap(model)(x.astype(dtype or "float32")).sum()
        return factor * y - jax.lax.stop_gradient(factor * y)

    model, x = random_model(eqx.nn.Linear, 4, 4), np.ones((4, 4), "f4")
    with pytest.raises(AssertionError, match=r"gradient of weight differs.* is [\d.]+\.$"):
        zoo.testing.assert_same_training(model, loss, x, mesh(data=2), compute_dtype=dtype)
