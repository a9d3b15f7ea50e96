"""Remat's policies, and the optimizer's state split over `data`."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    KEY,
    assert_close,
    assert_equal,
    cli,
    examples,
    held,
    loss_fn,
    mesh,
    mlp,
    plain_training,
    start,
)

X = np.random.default_rng(0).standard_normal((2, 256, 16), "f4")


def stack(remat):
    return zoo.nn.Stack(lambda key: zoo.nn.FeedForward(16, 64, key=key), 12, remat=remat, key=KEY)


def squares(model, x, key=None):
    return (zoo.batched(model)(x) ** 2).mean()


def stored(remat):
    """The elements that the forward pass keeps for the backward one."""
    pull = eqx.filter_eval_shape(lambda: eqx.filter_vjp(squares, stack(remat), X)[1])
    return sum(x.size for x in jax.tree.leaves(pull) if hasattr(x, "size"))


def test_each_policy_keeps_what_it_says():
    policies = jax.checkpoint_policies
    assert stored(False) > stored("products") > stored(True) == stored(policies.nothing_saveable)
    assert stored(policies.everything_saveable) > stored("products")


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["products", "offload", jax.checkpoint_policies.dots_saveable])
def test_no_policy_changes_the_gradient(remat):
    gradient = eqx.filter_jit(eqx.filter_grad(squares))
    assert_close(gradient(stack(remat), X), gradient(stack(False), X))


def test_an_unknown_policy_is_refused():
    with pytest.raises(zoo.UsageError, match="remat is 'dots'"):
        stack("dots")


def test_a_split_optimizer_holds_a_share_and_trains_alike():
    trainer, state = start(mesh(data=4, tensor=2), None, optax.adam(0.01), split_optimizer=True)
    batches = [examples(seed=seed) for seed in range(3)]
    for batch in batches:
        state, _ = trainer.step(state, batch)
    weight, moment = state.model.layers[0].weight, state.opt_state[0].mu.layers[0].weight
    assert (held(weight), np.prod(held(moment))) == ((12, 12), 12 * 12 / 4)
    assert_close(state.model, plain_training(mlp(), optax.adam(0.01), batches), atol=1e-5)


@pytest.mark.slow
def test_it_adds_only_a_gather_of_the_updated_weights():
    def kinds(split):
        trainer = zoo.Trainer(loss_fn, optax.adam(0.01), mesh(data=4), split_optimizer=split)
        return {(c.kind, c.phase) for c in zoo.explain(trainer, mlp(), examples()).collectives}

    assert kinds(True) - kinds(False) == {("all-gather", "update")}


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
def test_a_checkpoint_opens_either_way(tmp_path, split):
    trainer, state = start(mesh(data=4), None, optax.adam(0.01), split_optimizer=split)
    state, _ = trainer.step(state, examples())
    zoo.save_checkpoint(tmp_path / "saved", state)
    other, like = start(mesh(data=2), None, optax.adam(0.01), split_optimizer=not split)
    loaded = zoo.load_checkpoint(tmp_path / "saved", like)
    assert_equal((loaded.model, loaded.opt_state), (state.model, state.opt_state))
    assert np.prod(held(loaded.opt_state[0].mu.layers[0].weight)) == 24 * 12 / (1 if split else 2)
    assert_close(other.step(loaded, examples())[0].model, trainer.step(state, examples())[0].model)


@pytest.mark.slow
def test_a_run_takes_both_flags_and_resumes_without_them(tmp_path):
    (text := tmp_path / "text.txt").write_text("abcdefgh" * 100)
    line = ["train", "text", "--data", text, "--layers", 1, "--width", 8, "--context", 8]
    line += ["--mesh", "data=2", "--out", tmp_path / "run"]
    assert "split" in cli("explain", *line[1:-2], "--remat", "products", "--split-optimizer")
    cli(*line, "--steps", 2, "--remat", "products", "--split-optimizer")
    assert "step 2" in cli(*line, "--steps", 4)
