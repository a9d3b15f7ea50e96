from types import SimpleNamespace

import equinox as eqx
import jax
import optax
import pytest

import zoo
from tests import files
from tests.helpers import KEY, cli, command, examples, llama, loss_fn, mesh, mlp
from zoo._analysis.planning import _contenders, valid_meshes
from zoo._sharding.mesh import describe

TRAINER, FOUR = zoo.Trainer(loss_fn, optax.sgd(0.1), mesh()), jax.devices()[:4]


def plan(sizes, size, **options):
    return zoo.plan(
        TRAINER, eqx.filter_eval_shape(mlp, sizes), examples(size, sizes[0]), FOUR, **options
    )


@pytest.mark.slow
def test_wide_layers_go_to_tensor_and_large_batches_to_data():
    reports = plan([784, 10_000, 10_000, 10], 128, top=3)
    assert describe(reports[0].mesh) == "tensor=4"
    assert [r.seconds for r in reports] == sorted(r.seconds for r in reports)
    assert len(reports) == 3 and "communication" in repr(reports)
    assert describe(plan([12, 16, 16, 4], 8192, top=2)[0].mesh) == "data=4"


@pytest.mark.slow
def test_no_mesh_within_three_percent_of_the_best_is_left_out():
    def loss(model, batch, key):
        return (jax.vmap(model)(batch["x"]) ** 2).mean()

    model = eqx.filter_eval_shape(eqx.nn.MLP, 16, 16, 8192, 3, key=jax.random.key(0))
    arguments = zoo.Trainer(loss, optax.adam(0.1), mesh()), model, examples(8, 16), None, 2**40
    every, found = zoo.plan(*arguments, top=10, infer=True), zoo.plan(*arguments, infer=True)
    close = [describe(r.mesh) for r in every if r.seconds <= 1.03 * every[0].seconds]
    assert len(every) == 10 and len(close) > 1
    assert [describe(report.mesh) for report in found][: len(close)] == close


def test_a_mesh_of_an_untried_kind_is_compiled_though_its_estimate_is_worse():
    compiled = [SimpleNamespace(mesh=mesh(fsdp=4), seconds=2.0)]
    estimates = {"fsdp=4": 1, "data=2,fsdp=2": 1.02, "data=4": 1.2, "tensor=4": 1.3, "context=4": 2}
    queue = [{"data": 2, "fsdp": 2}, {"data": 4}, {"tensor": 4}, {"context": 4}]
    found = _contenders(queue, compiled, lambda sizes: estimates.get(describe(sizes), 9))
    assert found == [{"tensor": 4}, {"data": 2, "fsdp": 2}]


@pytest.mark.slow
def test_accumulation_where_memory_needs_it():
    (report,) = plan([12, 256, 4], 8192, memory_limit=2**20, top=1)
    assert report.accumulation_steps > 1 and report.bytes_per_device <= 2**20


@pytest.mark.slow
def test_when_nothing_fits_it_says_what_is_too_big():
    with pytest.raises(
        ValueError, match=r"weights and optimizer state take 4.*\n.*at least 17 devices"
    ):
        plan([2048, 2048, 4], 8, memory_limit=2**20)
    with pytest.raises(ValueError, match=r"the smallest layout tried.*\n.*(Temporaries|Weights)"):
        plan([64, 64, 64], 4, memory_limit=9000, top=1)


def test_only_axes_that_the_model_can_use():
    def alone(model):
        return {describe(sizes) for sizes in valid_meshes(model, 4) if len(sizes) == 1}

    assert alone(eqx.nn.Linear(64, 64, key=jax.random.key(0))) == {"data=4", "fsdp=4"}
    every = {f"{axis}=4" for axis in mesh().axis_names}
    assert alone(eqx.filter_eval_shape(llama, "Mixtral", num_layers=4)) == every
    assert alone(eqx.filter_eval_shape(llama, num_layers=3)) == every - {"expert=4", "pipeline=4"}


@pytest.mark.slow
def test_train_with_an_automatic_mesh(tmp_path):
    data = files.write(tmp_path / "a.csv", files.csv())
    flags = [
        "--mesh",
        "auto",
        "--cpu-devices",
        2,
        "--epochs",
        1,
        "--hidden",
        "2048,2048",
        "--data",
        data,
    ]
    assert "Mesh tensor=2 on 2" in command("train", "mnist-tp", *flags, "--out", tmp_path / "run")


ACCUMULATED = """
import dataclasses, jax, numpy as np, optax, zoo

@dataclasses.dataclass(frozen=True)
class Config:
    loss: str = "weighted"

def build(config):
    def loss_fn(model, batch, key):
        y, mask = zoo.batched(model)(batch["x"], key=key), batch["mask"]
        y = y + jax.random.normal(key, y.shape)
        if config.loss == "contrastive":
            return -jax.numpy.diag(jax.nn.log_softmax(y @ y.T)).mean()
        mean = (y**2 * mask).sum() / mask.sum()
        return zoo.Loss(mean, weight=mask.sum()) if config.loss == "weighted" else mean

    x = np.random.default_rng(0).normal(size=(8, 4))
    batch = {"x": x, "mask": np.arange(4) <= np.arange(8)[:, None] // 2}
    return zoo.Recipe(lambda key: zoo.models.MLP([4, 4], key=key), loss_fn, optax.sgd(0.1), [batch])
"""


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["weighted", "masked", "contrastive"])
def test_an_automatic_mesh_adds_no_accumulation_that_changes_the_loss(tmp_path, monkeypatch, loss):
    def tight(self, *_, accumulate=True, **__):
        if not accumulate:
            raise zoo.UsageError("Nothing fits")
        unchanged = {"inferred": {}, "remat": False, "remat_added": False, "split_optimizer": False}
        return [SimpleNamespace(mesh=mesh(data=2), accumulation_steps=4, **unchanged)]

    monkeypatch.setattr("zoo._cli.recipes.Chosen.plan", tight)
    (tmp_path / "mine.py").write_text(ACCUMULATED)
    flags = "--mesh", "auto", "--loss", loss, "--out", tmp_path / "run"
    if loss == "weighted":
        assert "Mesh data=2" in cli("train", tmp_path / "mine.py", *flags)
    else:
        with pytest.raises(zoo.UsageError, match="accumulation, which changes this loss"):
            cli("train", tmp_path / "mine.py", *flags)


@pytest.mark.slow
def test_remat_is_added_where_nothing_else_fits():
    trainer = zoo.Trainer(zoo.losses.language_modeling, optax.sgd(0.1), mesh())
    batch, one = {"tokens": jax.ShapeDtypeStruct((1, 512), "int32")}, jax.devices()[:1]
    plain, lean = (eqx.filter_eval_shape(llama, num_layers=12, remat=x) for x in (False, True))
    limit = zoo.explain(trainer, lean, batch).bytes_per_device
    (best,) = zoo.plan(trainer, plain, batch, one, limit)
    assert best.fits and best.remat is True and best.remat_added
    assert not zoo.plan(trainer, plain, batch, one)[0].remat


@pytest.mark.slow
def test_the_optimizer_is_split_where_no_mesh_splits_the_weights():
    def loss(model, x, key):
        return (zoo.batched(model)(x) ** 2).mean()

    whole = zoo.annotate(eqx.nn.Linear(512, 512, False, key=KEY), {"weight": zoo.REPLICATED})
    trainer, x = zoo.Trainer(loss, optax.adam(0.1), mesh(data=4)), examples(4, 512)["x"]
    unsplit = zoo.explain(trainer, whole, x)
    reports = zoo.plan(trainer, whole, x, FOUR, unsplit.bytes_per_device - 2**19, top=9)
    by_data = next(report for report in reports if describe(report.mesh) == "data=4")
    assert by_data.split_optimizer and by_data.memory.optimizer < 0.26 * unsplit.memory.optimizer
