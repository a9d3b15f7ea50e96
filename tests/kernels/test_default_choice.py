"""An accelerator gets its vendor's attention unasked. Here a CPU stands for it, with splash."""

import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, assert_close, mesh
from zoo._kernels import using
from zoo._kernels.attention import vendors

X = np.random.default_rng(0).standard_normal((2, 130, 16), "f4")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _as_on_a_tpu(monkeypatch):
    monkeypatch.setitem(vendors.BY_PLATFORM, "cpu", "splash")
    yield
    vendors._passes.cache_clear()
    jax.clear_caches()


def squares(model, x, key):
    return (zoo.batched(model)(x, key=key) ** 2).mean()


def attention(**options):
    return zoo.nn.Attention(16, 4, 2, causal=True, key=KEY, **options)


def explain(layer, x=X, **sizes):
    with using("accelerator"):
        return zoo.explain(zoo.Trainer(squares, optax.sgd(0.1), mesh(**sizes)), layer, x)


def takes_splash(layer, x=X):
    return any("splash" in kernel for kernel in explain(layer, x).kernels.values())


def trained(form, loss=squares):
    trainer = zoo.Trainer(loss, optax.sgd(0.1), mesh())
    with using(form):
        return trainer.step(trainer.init(attention(), key=KEY), X)[0].model


def test_it_is_taken_where_it_applies_after_one_trial():
    assert takes_splash(attention()) and takes_splash(attention(), X[:1, :128])
    assert vendors._passes.cache_info().misses == 1
    assert not takes_splash(attention(), X[:, :64])
    assert not takes_splash(attention(implementation="portable"))
    assert not takes_splash(attention(dropout=0.1))


def test_under_context_each_device_runs_it_on_some_heads():
    report = explain(attention(), context=2, tensor=2)
    assert list(report.kernels.values()) == ["splash, interpreted"]
    assert {c.kind for c in report.collectives if c.axes == ("context",)} >= {"all-to-all"}
    on = mesh(context=2, tensor=2)
    zoo.testing.assert_same_training(attention(), squares, X, on, steps=1, kernels=["accelerator"])


def wrong_forward(right):
    return lambda q, k, v, *rest: right(q, k, v[::-1], *rest)


def wrong_backward(right):
    return lambda q, k, v, *rest: right(q, 2 * k - jax.lax.stop_gradient(k), v, *rest)


def raising(_):
    return lambda *_: 1 / 0


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(wrong_forward, "differs"), (wrong_backward, "differs"), (raising, "raises ZeroDivision")],
)
def test_a_faulty_kernel_gives_way_to_the_portable_form(monkeypatch, spoil, reason):
    monkeypatch.setattr(vendors, "attend_by_splash", spoil(vendors.attend_by_splash))
    with pytest.warns(UserWarning, match=f"splash kernel {reason}.*portable form"):
        found = trained("accelerator")
    assert_close(found, trained("reference"))


def test_a_loss_with_a_second_derivative_gets_the_portable_form():
    def penalty(model, x, key):
        return (jax.grad(lambda x: squares(model, x, key))(x) ** 2).sum()

    with pytest.warns(UserWarning, match="With a fused kernel, this step raises"):
        found = trained("accelerator", penalty)
    assert_close(found, trained("reference", penalty))


def test_a_batch_that_is_filled_up_is_not_counted_as_the_models_work():
    assert explain(attention(), data=4).flops == pytest.approx(explain(attention()).flops)
