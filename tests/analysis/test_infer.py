"""Inferred splits: against Megatron's by hand, and by what the compiled step then does."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from benchmarks import infer as benchmark
from tests.helpers import KEY, cli, deep, llama, mesh
from zoo import COLUMN, ROW, Split
from zoo._sharding.mesh import describe

X = np.random.default_rng(0).standard_normal((8, 16), "f4")
MEGATRON = {f"layers.{i}.weight": split for i, split in enumerate([COLUMN, ROW, COLUMN, ROW])}


def stock(width=256):
    return eqx.nn.MLP(16, 16, width, 3, key=KEY)


def squares(model, x, key):
    return (jax.vmap(model)(x) ** 2).mean()


def test_columns_then_rows_and_no_bias():
    assert zoo.infer_splits(stock(), squares, X) == MEGATRON


def test_shapes_are_enough():
    shapes = eqx.filter_eval_shape(stock, 2**16), jax.ShapeDtypeStruct((8, 16), "f4")
    assert zoo.infer_splits(shapes[0], squares, shapes[1]) == MEGATRON


def test_only_sizes_that_the_axis_divides():
    assert zoo.infer_splits(stock(252), squares, X, tensor=3) == MEGATRON
    assert zoo.infer_splits(stock(256), squares, X, tensor=3) == {}
    with pytest.raises(ValueError, match="at least 2"):
        zoo.infer_splits(stock(), squares, X, tensor=1)


def test_given_splits_are_kept_and_built_on():
    given = zoo.annotate(stock(), {"layers.1.weight": COLUMN})
    found = zoo.infer_splits(given, squares, X)
    assert (found["layers.1.weight"], found["layers.2.weight"]) == (COLUMN, ROW)


def test_heads_stay_whole_whatever_the_fields_are_called():
    class Odd(eqx.Module):
        a: jax.Array
        b: jax.Array
        c: jax.Array
        d: jax.Array

        def __call__(self, x):
            q, k, v = ((x @ w).reshape(len(x), -1, 16) for w in (self.a, self.b, self.c))
            return jax.nn.dot_product_attention(q, k, v).reshape(len(x), -1) @ self.d

    shapes = [(64, 128), (64, 32), (64, 32), (128, 64)]  # eight heads share two of keys
    found = zoo.infer_splits(Odd(*map(np.ones, shapes)), squares, np.ones((2, 9, 64), "f4"))
    of_queries, of_keys = Split(None, "tensor", unit=64), Split(None, "tensor", unit=16)
    assert found == dict(a=of_queries, b=of_keys, c=of_keys, d=Split("tensor", None, unit=64))


def test_an_unknown_operation_is_a_cost():
    def loss(model, x, key):
        hidden = jax.vmap(model.layers[0])(x)
        shape = jax.ShapeDtypeStruct(hidden.shape, hidden.dtype)
        hidden += jax.pure_callback(np.sin, shape, jax.lax.stop_gradient(hidden))
        hidden = jax.vmap(model.layers[2])(jnp.tanh(jax.vmap(model.layers[1])(hidden)))
        return jnp.linalg.slogdet(hidden[:, :8])[1] + (hidden**2).mean()

    found = zoo.infer_splits(stock(), loss, X)
    assert (found["layers.1.weight"], found["layers.2.weight"]) == (COLUMN, ROW)


LEFT_OUT = {"neural ode", "eqx-zoo llama", "lstm"}  # two need a package; the last is a known miss


@pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")
@pytest.mark.parametrize(
    "name",
    [x if x in ("bert", "resnet") else deep(x) for x in sorted(benchmark.CASES.keys() - LEFT_OUT)],
)
@pytest.mark.slow
def test_near_the_reference_in_arithmetic_and_bytes(name):
    with jax.numpy_rank_promotion("allow"):
        assert benchmark.compare(name, benchmark.CASES[name])


def test_explain_describes_the_model_as_given_and_prints_code():
    trainer = zoo.Trainer(squares, optax.sgd(0.1), mesh(tensor=2))
    plain, applied = (zoo.explain(trainer, stock(), X, infer=infer) for infer in (False, True))
    assert (plain.device_flops, applied.device_flops) == (plain.flops, plain.flops / 2)
    assert plain.inferred == MEGATRON and "zoo.infer_splits" in plain.advice[0]
    assert not any("Activations are regrouped" in advice for advice in applied.advice)
    names = {"zoo": zoo, "model": stock()}
    exec(repr(plain)[repr(plain).index("model = zoo.annotate") :], names)
    assert zoo.splits_of(names["model"]).items() >= MEGATRON.items()


@pytest.mark.slow
def test_a_model_with_splits_of_its_own_gets_no_others():
    trainer = zoo.Trainer(zoo.losses.language_modeling, optax.sgd(0.1), mesh(tensor=2))
    batch = {"tokens": np.zeros((2, 8), "i4")}
    report = zoo.explain(trainer, eqx.filter_eval_shape(llama), batch, infer=True)
    assert report.inferred == {} and "annotate" not in repr(report)


def test_frozen_weights_stay_frozen_when_splits_are_applied():
    model = stock()
    flags = eqx.tree_at(lambda m: m.layers[3].weight, jax.tree.map(lambda _: False, model), True)
    trainer = zoo.Trainer(squares, optax.sgd(0.1, 0.9), mesh(tensor=2), trainable=flags)
    assert zoo.explain(trainer, model, X, infer=True).memory.optimizer == 16 * 128 * 4


@pytest.mark.slow
def test_plan_considers_tensor_only_when_asked_to_infer():
    trainer, model = (
        zoo.Trainer(squares, optax.sgd(0.1), mesh()),
        eqx.filter_eval_shape(stock, 2048),
    )
    plain, applied = (
        zoo.plan(trainer, model, X, jax.devices()[:2], top=3, infer=infer)
        for infer in (False, True)
    )
    assert {describe(report.mesh) for report in plain} == {"data=2", "fsdp=2"}
    assert '"layers.1.weight": zoo.ROW' in repr(plain)
    assert describe(applied[0].mesh) == "tensor=2"


RECIPE = """
import dataclasses, equinox as eqx, jax, numpy as np, optax, zoo

@dataclasses.dataclass(frozen=True)
class Config:
    pass

def build(config):
    make = lambda key: eqx.nn.MLP(16, 16, 512, 1, key=key)
    loss = lambda model, x, key: (jax.vmap(model)(x) ** 2).mean()
    return zoo.Recipe(make, loss, optax.sgd(0.1), [np.ones((8, 16), "f4")] * 2)
"""


@pytest.mark.slow
def test_an_automatic_mesh_applies_splits_and_the_run_keeps_them(tmp_path):
    (tmp_path / "mine.py").write_text(RECIPE)
    train = ["train", tmp_path / "mine.py", "--out", tmp_path / "run", "--mesh"]
    cli(*train, "auto")
    recorded = json.loads((tmp_path / "run/run.json").read_text())["inferred_splits"]
    assert recorded["layers.1.weight"] == {"axes": [None, "tensor"], "unit": 1}
    assert "16x256" in cli(*train, "data=1,tensor=2")


@pytest.mark.deep
def test_the_physics_informed_recipe_finds_the_solution(tmp_path):
    assert "32x64" in cli("train", "poisson", "--out", tmp_path, "--steps", 1000)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval_error"] < 0.02  # the solution's mean is 0.405


def test_a_layer_with_a_shard_map_of_its_own_is_traced():
    class Row(eqx.Module):
        weight: jax.Array = zoo.param(zoo.ROW)

        def __call__(self, x):
            specs = {"in_specs": (jax.P("tensor"), jax.P(None, "tensor")), "out_specs": jax.P()}
            product = jax.shard_map(
                lambda x, w: jax.lax.psum(w @ x, "tensor"), axis_names={"tensor"}, **specs
            )
            return product(x, self.weight)

    def loss_fn(model, x, key):
        return (zoo.batched(lambda x: model[1](model[0](x)))(x) ** 2).mean()

    model = eqx.nn.Linear(8, 8, key=jax.random.key(0)), Row(np.ones((8, 8), "f4"))
    assert zoo.infer_splits(model, loss_fn, np.ones((4, 8)))["1.weight"] == zoo.ROW
