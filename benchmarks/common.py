"""What the contenders share.

A contender is a generator. It sets up and yields; then, for each round, it does the work, waits
for it, and yields `{"check": ...}`: a loss or other number on which all contenders must agree.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any


def use_devices(count: int) -> list[Any]:
    """Accelerators if there are any, else virtual CPU devices."""
    import jax

    jax.config.update("jax_num_cpu_devices", count)
    if jax.device_count() < count:
        raise RuntimeError(f"it needs {count} devices, and found {jax.device_count()}")
    return jax.devices()[:count]


def peer_mesh(**sizes: int) -> tuple[Any, Any]:
    """A mesh made without zoo, and a function from a spec's parts to a sharding on it."""
    import math

    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    devices = use_devices(math.prod(sizes.values()))
    kinds = (AxisType.Auto,) * len(sizes)
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds, devices=devices)
    return mesh, lambda *parts: NamedSharding(mesh, PartitionSpec(*parts))


def rounds(
    step: Callable[..., Any], state: Any, batch: Any, steps: int = 1, **extra: Any
) -> Iterator[Any]:
    """Of `state, loss = step(state, batch)`. `extra` is a `note`, or the `hlo` and its `mesh`."""
    import jax

    yield
    while True:
        for _ in range(steps):
            state, loss = step(state, batch)
        jax.block_until_ready(state)
        yield {"check": float(loss["loss"] if isinstance(loss, dict) else loss), **extra}


def equinox_rounds(
    loss: Callable[..., Any], model: Any, optimizer: Any, batch: Any, steps: int = 1
) -> Iterator[Any]:
    """The step of Equinox's own examples, with donation."""
    import equinox as eqx
    import jax

    @eqx.filter_jit(donate="all-except-first")
    def step(batch: Any, model: Any, opt_state: Any) -> Any:
        value, grads = eqx.filter_value_and_grad(loss)(model, batch)
        updates, opt_state = optimizer.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), opt_state), value

    state = model, optimizer.init(eqx.filter(model, eqx.is_array))
    return rounds(lambda state, batch: step(batch, *state), state, jax.device_put(batch), steps)


def torch_device() -> str:
    import torch

    torch.set_num_threads(os.cpu_count())  # by default it leaves hyperthreads idle
    return "cuda" if torch.cuda.is_available() else "cpu"


def torch_rounds(loss: Callable[[], Any], optimizer: Any) -> Iterator[Any]:
    yield
    while True:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        yield {"check": value.item()}
