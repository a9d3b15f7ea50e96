"""Each fault, in a model and a setting, and the call that checks it."""

import ast
import functools
import linecache
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

import zoo
from benchmarks.faults import layers
from benchmarks.faults.layers import DIM, TIME, split

X = np.random.default_rng(0).normal(size=(8, TIME, DIM)).astype("float32")


class Case(NamedTuple):
    """`check(fault)` must fail, and `check("")` must pass."""

    kind: str
    fault: str
    check: Callable[[str], Any]
    layer: str = "blocks.2.layer"
    setting: str = ""

    @property
    def name(self):
        return f"{self.fault}, {self.setting}".rstrip(", ")


def points_at(mismatch, fault):
    """Whether its line is of a statement that ends in the fault's name."""
    if mismatch.source is None:
        return False
    file, _, number = mismatch.source.rpartition(":")
    text = "".join(linecache.getlines(file))
    return any(
        linecache.getline(file, node.end_lineno).rstrip().endswith(f"# {fault}")
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Assign | ast.Return)
        and node.lineno <= int(number) <= node.end_lineno
    )


class Block(eqx.Module):
    norm: zoo.nn.RMSNorm
    layer: eqx.Module
    gate: jax.Array

    def __init__(self, layer, gate):
        self.norm, self.layer, self.gate = zoo.nn.RMSNorm(DIM), layer, jnp.full((1, DIM), gate)

    def __call__(self, x, key):
        return x + self.gate * self.layer(self.norm(x), key)


class Model(eqx.Module):
    """The third of four blocks has the fault."""

    blocks: list[Block]
    table: jax.Array

    def __init__(self, cls, fault, gate=0.5, table_type="float32"):
        keys = jax.random.split(jax.random.key(0), 4)
        self.blocks = [Block(cls(fault if i == 2 else "", keys[i]), gate) for i in range(4)]
        self.table = jnp.cos(jnp.arange(TIME * DIM)).reshape(TIME, DIM).astype(table_type)

    def __call__(self, x, key):
        x = x + lax.stop_gradient(self.table).astype(x.dtype)
        for block, own in zip(self.blocks, jax.random.split(key, 4), strict=True):
            x = block(x, own)
        return x


class Switched(eqx.Module):
    """A stack's layers share their code, so a flag among the arrays says which has the fault."""

    layer: layers.FeedForward
    sound: layers.FeedForward
    is_faulty: jax.Array

    def __call__(self, x, key):
        return (
            x + lax.cond(self.is_faulty, lambda: self.layer(x, key), lambda: self.sound(x, key)) / 8
        )


def squares(model, x, key, scale=1.0):
    return scale * (zoo.batched(model)(x, key=key).astype("float32") ** 2).mean()


def trained(model, loss=squares, batch=X, axis="tensor", **options):
    options = {"meshes": zoo.make_mesh(data=2, **{axis: 2}), "kernels": ["cpu"]} | options
    return zoo.testing.assert_same_training(model, loss, batch, **options)


def in_layer(kind, cls, fault, axis="tensor", setting="", gate=0.5, **options):
    return Case(
        kind, fault, lambda f: trained(Model(cls, f, gate), axis=axis, **options), setting=setting
    )


def stacked(fault):
    def block(key):
        return Switched(
            layers.FeedForward(fault, key), layers.FeedForward("", key), jnp.bool_(False)
        )

    stack = zoo.nn.Stack(block, 64, key=jax.random.key(0))
    stack = eqx.tree_at(lambda s: s.layers.is_faulty, stack, jnp.arange(64) == 41)
    return trained({"blocks": stack}, lambda model, x, key: squares(model["blocks"], x, key))


def beside_a_frozen_table(fault):
    model = Model(layers.FeedForward, fault, table_type="bfloat16")
    return trained(model, trainable=lambda x: x.dtype == jnp.float32)


def in_float64(fault):
    with jax.enable_x64():
        return trained(Model(layers.FeedForward, fault), compute_dtype="float64")


def outputs(fault, gate=0.5, dtype="float32"):
    model = jax.tree.map(lambda x: x.astype(dtype), Model(layers.FeedForward, fault, gate))
    return zoo.testing.assert_same_outputs(model, X, meshes=zoo.make_mesh(data=2, tensor=2))


def optimizer(fault, rate=1e-2):
    """Clips each split matrix's gradient to a norm of 1e-3."""

    def local(gradient):
        squares = (gradient**2).sum()  # clipped locally
        if fault != "clipped locally":
            squares = lax.psum(squares, "tensor")
        update = -1e-3 * gradient * lax.rsqrt(squares + 1e-20)
        if fault == "update twice the size":
            update = update * lax.axis_size("tensor")  # update twice the size
        return update

    def update(gradients, params):
        return jax.tree.map(
            lambda g: split(local, P("tensor"), P("tensor"))(g) if len(g) > 1 else -g, gradients
        )

    return optax.chain(optax.stateless(update), optax.scale_by_learning_rate(rate, flip_sign=False))


def with_optimizer(fault, **options):
    return trained(Model(layers.FeedForward, ""), optimizer=optimizer(fault, **options))


def masked_loss(fault):
    def loss(model, batch, key):
        def local(errors, mask):
            if fault == "mean of the devices' means":
                return lax.pmean(
                    (errors * mask).sum() / mask.sum(), "data"
                )  # mean of the devices' means
            return lax.psum((errors * mask).sum(), "data") / lax.psum(mask.sum(), "data")

        errors = (zoo.batched(model)(batch["x"], key=key) ** 2).mean(-1)
        return split(local, P("data"), P(), "data")(errors, batch["mask"])

    mask = np.arange(TIME) <= np.arange(8)[:, None]
    return trained(Model(layers.FeedForward, ""), loss, {"x": X, "mask": mask})


def accumulated(fault):
    def loss(model, batch, key):
        y, mask = zoo.batched(model)(batch["x"], key=key), batch["mask"]
        if fault == "contrastive loss":
            return -jnp.diag(jax.nn.log_softmax(y[:, 0] @ y[:, 1].T)).mean()
        mean = ((y**2).mean(-1) * mask).sum() / mask.sum()
        return mean if fault == "masked mean" else zoo.Loss(mean, weight=mask.sum())

    batch = {"x": X, "mask": np.arange(TIME) <= np.arange(8)[:, None]}
    return trained(Model(layers.Dropped, ""), loss, batch, accumulation_steps=2)


def own_step(fault):
    """As with `pmap`, and with an update that is a millionth of the weights."""

    def local(model, x):
        gradients = jax.grad(lambda model: (jax.vmap(jax.vmap(model))(x) ** 2).mean())(model)
        if fault == "gradients summed":
            gradients = lax.psum(gradients, "data")  # gradients summed
        else:
            gradients = lax.pmean(gradients, "data")
        return jax.tree.map(lambda w, g: w - 1e-6 * g, model, gradients)

    def step(model, x):
        return split(local, (P(), P("data")), P(), "data")(model, x)

    model = eqx.nn.Linear(DIM, DIM, key=jax.random.key(0))
    return zoo.testing.assert_same_results(step, model, X, meshes=zoo.make_mesh(data=4))


_FF, _NEAR_ZERO = layers.FeedForward, functools.partial(squares, scale=1e-8)
_WARM_UP = optax.linear_schedule(0, 1e-2, 100, transition_begin=3)
CASES = [
    in_layer("Sums", _FF, "no sum"),
    in_layer("Sums", _FF, "mean for sum"),
    in_layer("Sums", _FF, "summed twice"),
    in_layer("Sums", layers.Activated, "activation before the sum"),
    in_layer("Biases", _FF, "bias in the sum"),
    in_layer("Precision", _FF, "sum in bfloat16"),
    in_layer("Norms", layers.Normed, "local mean"),
    in_layer("Norms", layers.Normed, "local variance"),
    in_layer("Norms", layers.Normed, "local count"),
    in_layer("Softmax", layers.Softmax, "local maximum"),
    in_layer("Softmax", layers.Softmax, "local softmax"),
    in_layer("Top-k", layers.Sparse, "local top-k"),
    in_layer("Order", layers.Gated, "halves of a slice"),
    in_layer("Order", layers.Gated, "gathered on a new axis"),
    in_layer("Tables", layers.Table, "no offset"),
    in_layer("Tables", layers.Table, "unmasked rows"),
    in_layer("Keys", layers.Dropped, "a key for each device"),
    in_layer("Keys", layers.Dropped, "one key for all"),
    in_layer("Custom gradients", layers.OwnGradient, "gradient averaged"),
    in_layer("Custom gradients", layers.OwnGradient, "gradient summed twice"),
    in_layer("Custom gradients", layers.OwnGradient, "gradient stopped"),
    in_layer("Clipping", layers.OwnGradient, "gradient clipped locally"),
    in_layer("Positions", layers.Timed, "local positions", "context"),
    in_layer("Halos", layers.Timed, "no halo", "context"),
    in_layer("Halos", layers.Timed, "halo wraps round", "context"),
    in_layer("Means of means", layers.Timed, "mean of means", "context"),
    in_layer("Rings", layers.Ring, "ring a turn short", "context"),
    in_layer("Rings", layers.Ring, "ring backwards", setting="default meshes", meshes=None),
    in_layer("Sums", _FF, "no sum", setting="a loss of 1e-8", loss=_NEAR_ZERO),
    in_layer("Sums", _FF, "no sum", setting="LayerScale", gate=1e-6),
    in_layer("Sums", _FF, "no sum", setting="bfloat16", compute_dtype="bfloat16"),
    in_layer(
        "Biases", _FF, "bias in the sum", setting="zero gates", gate=0.0, optimizer=optax.sgd(0.0)
    ),
    Case(
        "Sums",
        "no sum",
        lambda f: outputs(f, 1e-6, "bfloat16"),
        setting="outputs, LayerScale, bfloat16",
    ),
    Case("Copies", "first device only", outputs, setting="outputs"),
    Case("Scales", "one percent", beside_a_frozen_table, setting="a frozen bfloat16 table"),
    in_layer("Scales", _FF, "one percent", setting="bfloat16", compute_dtype="bfloat16"),
    Case("Scales", "one in 100,000", in_float64, setting="float64"),
    Case("Biases", "bias in the sum", stacked, "blocks.41.layer", "a Stack of 64"),
    Case("Clipping", "clipped locally", with_optimizer, "optimizer"),
    Case(
        "Updates",
        "update twice the size",
        lambda f: with_optimizer(f, rate=_WARM_UP),
        "optimizer",
        "a warm-up from 0",
    ),
    Case("Updates", "gradients summed", own_step, "function", "a step of one's own"),
    Case("Means of means", "mean of the devices' means", masked_loss, "loss"),
    Case("Accumulation", "masked mean", accumulated, "loss"),
    Case("Accumulation", "contrastive loss", accumulated, "loss"),
]
