"""An epoch of MNIST: 784-512-10, swish, SGD, 468 batches of 128 from bytes on the host."""

import gzip
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.common import peer_mesh, use_devices

BATCH, STEPS, RATE = 128, 468, 0.1


def epoch() -> dict[str, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        path = Path(__file__).parent.parent / f"zoo/data/mnist/train-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = read("images-idx3", 16)[: STEPS * BATCH * 784].reshape(STEPS, BATCH, 784)
    labels = read("labels-idx1", 8)[: STEPS * BATCH].reshape(STEPS, BATCH).astype(np.int32)
    return {"image": images, "label": labels}


def batches() -> list[dict[str, np.ndarray]]:
    data = epoch()
    return [{name: field[i] for name, field in data.items()} for i in range(STEPS)]


def weights() -> list[np.ndarray]:
    """As (in, out) matrices, each followed by its bias."""
    random = np.random.default_rng(0)
    shapes = [(784, 512), (512,), (512, 10), (10,)]
    return [0.03 * random.standard_normal(shape, np.float32) for shape in shapes]


def with_weights(model: Any, arrays: list[np.ndarray]) -> Any:
    import equinox as eqx

    def where(model: Any) -> list[Any]:
        return [x for layer in model.layers for x in (layer.weight, layer.bias)]

    return eqx.tree_at(where, model, [jnp.array(x.T) for x in arrays])


def loss_of(forward: Callable[[Any], Any], batch: dict[str, Any]) -> Any:
    logits = forward(batch["image"] / 255)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def plain_step(params: list[Any], batch: dict[str, Any]) -> tuple[list[Any], Any]:
    def loss(p: list[Any]) -> Any:
        return loss_of(lambda x: jax.nn.swish(x @ p[0] + p[1]) @ p[2] + p[3], batch)

    value, grads = jax.value_and_grad(loss)(params)
    return [p - RATE * g for p, g in zip(params, grads, strict=True)], value


def loop(step: Callable[..., Any], state: Any, split: Any) -> Iterator[Any]:
    data = batches()
    yield
    while True:
        losses = []
        for batch in data:
            state, loss = step(state, jax.device_put(batch, split))
            losses.append(loss)
            if len(losses) > 8:  # JAX 0.10 deadlocks with too many steps in flight
                losses[-8].block_until_ready()
        yield {"check": float(np.mean(jax.device_get(losses)))}


def zoo_fit(devices: int) -> Iterator[Any]:
    import zoo

    mesh = zoo.make_mesh(devices=use_devices(devices))
    model = with_weights(zoo.models.MLP([784, 512, 10], key=jax.random.key(0)), weights())
    trainer = zoo.Trainer(lambda m, b, key: loss_of(zoo.batched(m), b), optax.sgd(RATE), mesh)
    state, data, reports = trainer.init(model, key=jax.random.key(0)), batches(), []
    yield
    while True:
        state = trainer.fit(state, data, callbacks=[lambda _, report: reports.append(report)])
        yield {"check": reports[-1]["train_loss"]}


def jax_loop(devices: int) -> Iterator[Any]:
    _, on = peer_mesh(data=devices)
    return loop(jax.jit(plain_step, donate_argnums=0), jax.device_put(weights(), on()), on("data"))


def jax_scan(devices: int) -> Iterator[Any]:
    _, on = peer_mesh(data=devices)
    params, data = jax.device_put(weights(), on()), epoch()
    scan = jax.jit(lambda params, data: jax.lax.scan(plain_step, params, data), donate_argnums=0)
    yield
    while True:
        params, losses = scan(params, jax.device_put(data, on(None, "data")))
        yield {"check": float(np.mean(jax.device_get(losses)))}


def equinox_loop(devices: int) -> Iterator[Any]:
    import equinox as eqx

    _, on = peer_mesh(data=devices)
    model = with_weights(
        eqx.nn.MLP(784, 10, 512, 1, jax.nn.swish, key=jax.random.key(0)), weights()
    )
    sgd = optax.sgd(RATE)

    @eqx.filter_jit(donate="all")
    def step(state: Any, batch: Any) -> Any:
        model, opt_state = state
        loss, grads = eqx.filter_value_and_grad(lambda m: loss_of(jax.vmap(m), batch))(model)
        updates, opt_state = sgd.update(grads, opt_state)
        return eqx.filter_shard((eqx.apply_updates(model, updates), opt_state), on()), loss

    state = model, sgd.init(eqx.filter(model, eqx.is_array))
    return loop(step, eqx.filter_shard(state, on()), on("data"))


def flax_nnx_loop(devices: int) -> Iterator[Any]:
    from flax import nnx

    _, on = peer_mesh(data=devices)
    first, last = nnx.Linear(784, 512, rngs=nnx.Rngs(0)), nnx.Linear(512, 10, rngs=nnx.Rngs(0))
    for param, x in zip((first.kernel, first.bias, last.kernel, last.bias), weights(), strict=True):
        param[...] = jnp.array(x)
    model = nnx.Sequential(first, jax.nn.swish, last)
    # Split once, outside the loop, as Flax's guide to performance recommends.
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(RATE), wrt=nnx.Param)))

    def step(state: Any, batch: Any) -> Any:
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(loss_of)(model, batch)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    return loop(jax.jit(step, donate_argnums=0), jax.device_put(state, on()), on("data"))
