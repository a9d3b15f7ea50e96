"""Layers written with `shard_map`, each from one (time, dim) array to another.

`fault` names the mistake that one makes, or is empty. The faulty line ends in a comment with that
name, which is how the benchmark knows where the check should point.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import zoo

TIME, DIM, WIDE = 12, 24, 48
ROWS, COLUMNS = P("tensor"), P(None, "tensor")


def drawn(key, *shape):
    return jax.random.normal(key, shape) / shape[-1] ** 0.5


def split(function, in_specs, out_specs, axis="tensor"):
    """Unchecked, as most such code is: JAX's own check would refuse some of these faults."""
    return jax.shard_map(
        function, in_specs=in_specs, out_specs=out_specs, axis_names={axis}, check_vma=False
    )


class Planted(eqx.Module):
    up: jax.Array = zoo.param(zoo.COLUMN)
    down: jax.Array = zoo.param(zoo.ROW)
    bias: jax.Array = zoo.param(zoo.REPLICATED)
    fault: str = eqx.field(static=True)

    def __init__(self, fault, key):
        k1, k2, k3 = jax.random.split(key, 3)
        self.up, self.down, self.bias = drawn(k1, WIDE, DIM), drawn(k2, DIM, WIDE), drawn(k3, DIM)
        self.fault = fault


class FeedForward(Planted):
    def __call__(self, x, key):
        def local(up, down, bias, x):
            hidden = jnp.tanh(x @ up.T)
            if self.fault == "no sum":
                return hidden @ down.T + bias[None]  # no sum
            partial = hidden @ down.T
            if self.fault == "mean for sum":
                total = lax.pmean(partial, "tensor")  # mean for sum
            elif self.fault == "bias in the sum":
                return lax.psum(partial + bias[None], "tensor")  # bias in the sum
            else:
                total = lax.psum(partial, "tensor")
            others = lax.axis_size("tensor") - 1
            if self.fault == "summed twice":
                total = lax.psum(total, "tensor")  # summed twice
            if self.fault == "one percent":
                total = total * (1 + 0.01 * others)  # one percent
            if self.fault == "one in 100,000":
                total = total * (1 + 1e-5 * others)  # one in 100,000
            if self.fault == "sum in bfloat16" and others:
                total = lax.psum(partial.astype("bfloat16"), "tensor").astype(
                    x.dtype
                )  # sum in bfloat16
            if self.fault == "first device only":
                total = jnp.where(
                    lax.axis_index("tensor") == 0, total, partial
                )  # first device only
            return total + bias[None]

        return split(local, (ROWS, COLUMNS, P(), P()), P())(self.up, self.down, self.bias, x)


class Activated(Planted):
    """One device takes another branch, so the two programs share no line."""

    def __call__(self, x, key):
        if jax.sharding.get_abstract_mesh().shape["tensor"] == 1:
            return jax.nn.silu((x @ self.up.T) @ self.down.T)

        def local(up, down, x):
            partial = (x @ up.T) @ down.T
            if self.fault == "activation before the sum":
                return lax.psum(jax.nn.silu(partial), "tensor")  # activation before the sum
            return jax.nn.silu(lax.psum(partial, "tensor"))

        return split(local, (ROWS, COLUMNS, P()), P())(self.up, self.down, x)


class Normed(Planted):
    def __call__(self, x, key):
        def local(up, down, x):
            hidden = x @ up.T
            if self.fault == "local mean":
                mean = hidden.mean(-1, keepdims=True)  # local mean
            else:
                mean = lax.pmean(hidden.mean(-1, keepdims=True), "tensor")
            centred = hidden - mean
            if self.fault == "local variance":
                variance = (centred**2).mean(-1, keepdims=True)  # local variance
            elif self.fault == "local count":
                squares = lax.psum((centred**2).sum(-1, keepdims=True), "tensor")
                variance = squares / hidden.shape[-1]  # local count
            else:
                variance = lax.pmean((centred**2).mean(-1, keepdims=True), "tensor")
            normed = centred * lax.rsqrt(variance + 1e-5)
            return lax.psum(normed @ down.T, "tensor")

        return split(local, (ROWS, COLUMNS, P()), P())(self.up, self.down, x)


class Softmax(Planted):
    def __call__(self, x, key):
        def local(up, down, x):
            scores = x @ up.T
            top = lax.stop_gradient(scores.max(-1, keepdims=True))  # local maximum
            if self.fault != "local maximum":
                top = lax.pmax(top, "tensor")
            powers = jnp.exp(scores - top)
            total = powers.sum(-1, keepdims=True)  # local softmax
            if self.fault != "local softmax":
                total = lax.psum(total, "tensor")
            return lax.psum(8 * (powers / total) @ down.T, "tensor")

        return split(local, (ROWS, COLUMNS, P()), P())(self.up, self.down, x)


class Sparse(Planted):
    def __call__(self, x, key):
        def local(up, down, x):
            hidden = x @ up.T
            if self.fault == "local top-k":
                least = lax.top_k(hidden, 6)[0][:, -1:]  # local top-k
            else:
                least = lax.top_k(lax.all_gather(hidden, "tensor", axis=1, tiled=True), 6)[0][
                    :, -1:
                ]
            kept = jnp.where(hidden >= least, hidden, 0)
            return lax.psum(kept @ down.T, "tensor")

        return split(local, (ROWS, COLUMNS, P()), P())(self.up, self.down, x)


class Gated(Planted):
    """The halves of `up` are the gates and the values."""

    def __call__(self, x, key):
        def local(up, x):
            hidden = x @ up.T
            if self.fault == "halves of a slice":
                gates, values = jnp.split(hidden, 2, axis=-1)  # halves of a slice
                return lax.all_gather(jnp.tanh(gates) * values, "tensor", axis=1, tiled=True)
            if self.fault == "gathered on a new axis":
                whole = lax.all_gather(hidden, "tensor", axis=2).reshape(
                    TIME, WIDE
                )  # gathered on a new axis
            else:
                whole = lax.all_gather(hidden, "tensor", axis=1, tiled=True)
            gates, values = jnp.split(whole, 2, axis=-1)
            return jnp.tanh(gates) * values

        return split(local, (ROWS, P()), P())(self.up, x)


class Table(Planted):
    """Looks up rows of a table that is split by rows."""

    def __call__(self, x, key):
        def local(table, ids):
            rows = len(table)
            if self.fault == "no offset":
                mine = ids % rows  # no offset
            else:
                mine = ids - lax.axis_index("tensor") * rows
            if self.fault == "unmasked rows":
                found = table[jnp.clip(mine, 0, rows - 1)]  # unmasked rows
            else:
                found = table[jnp.clip(mine, 0, rows - 1)] * ((mine >= 0) & (mine < rows))[:, None]
            return lax.psum(found, "tensor")

        return x * split(local, (ROWS, P()), P())(self.up, 7 * jnp.arange(TIME) % WIDE)


class Dropped(Planted):
    def __call__(self, x, key):
        def local(up, down, keep, x):
            hidden = x @ up.T
            if self.fault == "a key for each device":
                own = jax.random.fold_in(key, lax.axis_index("tensor"))  # a key for each device
                keep = jax.random.bernoulli(own, 0.8, hidden.shape)
            if self.fault == "one key for all":
                keep = jax.random.bernoulli(key, 0.8, hidden.shape)  # one key for all
            return lax.psum((hidden * keep) @ down.T, "tensor")

        keep = jax.random.bernoulli(key, 0.8, (TIME, WIDE))
        return split(local, (ROWS, COLUMNS, COLUMNS, P()), P())(self.up, self.down, keep, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _summed(partial, fault):
    return lax.psum(partial, "tensor")


def _summed_backward(fault, _, cotangent):
    if fault == "gradient averaged":
        return (lax.pmean(cotangent, "tensor"),)  # gradient averaged
    total = lax.psum(cotangent, "tensor")
    if fault == "gradient summed twice":
        return (lax.psum(total, "tensor"),)  # gradient summed twice
    return (total,)


_summed.defvjp(lambda partial, fault: (_summed(partial, fault), None), _summed_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _clipped(hidden, fault):
    return hidden


def _clipped_backward(fault, _, cotangent):
    squares = (cotangent**2).sum()  # gradient clipped locally
    if fault != "gradient clipped locally":
        squares = lax.psum(squares, "tensor")
    return (1e-2 * cotangent * lax.rsqrt(squares),)


_clipped.defvjp(lambda hidden, fault: (hidden, None), _clipped_backward)


class OwnGradient(Planted):
    def __call__(self, x, key):
        def local(up, down, x):
            hidden = _clipped(jnp.tanh(x @ up.T), self.fault)
            partial = hidden @ down.T
            if self.fault == "gradient stopped":
                rest = lax.stop_gradient(lax.psum(partial, "tensor") - partial)
                return partial + rest  # gradient stopped
            return _summed(partial, self.fault)

        return split(local, (ROWS, COLUMNS, P()), P())(self.up, self.down, x)


class Timed(Planted):
    """Works along time, which `context` splits."""

    def __call__(self, x, key):
        def local(x):
            count, index = lax.axis_size("context"), lax.axis_index("context")
            if self.fault == "local positions":
                positions = jnp.arange(len(x))  # local positions
            else:
                positions = index * len(x) + jnp.arange(len(x))
            x = x + jnp.sin(positions)[:, None].astype(x.dtype)
            if self.fault == "no halo":
                before = jnp.zeros_like(x[-1:])  # no halo
            elif self.fault == "halo wraps round":
                before = lax.ppermute(
                    x[-1:], "context", [(i, (i + 1) % count) for i in range(count)]
                )  # halo wraps round
                before = before * (count > 1)
            else:
                before = lax.ppermute(x[-1:], "context", [(i, i + 1) for i in range(count - 1)])
            x = x + jnp.concatenate([before, x[:-1]]) / 2  # no halo
            counted = (positions[:, None] % 5 > 2).astype(x.dtype) + (positions[:, None] < 2)
            total, weight = (x * counted).sum(0, keepdims=True), counted.sum()
            if self.fault == "mean of means":
                mean = lax.pmean(total / jnp.maximum(weight, 1), "context")  # mean of means
            else:
                mean = lax.psum(total, "context") / lax.psum(weight, "context")
            return x - mean

        return split(local, P("context"), P("context"), "context")(x)


class Ring(Planted):
    """Causal linear attention, with keys that go round the devices."""

    def __call__(self, x, key):
        def local(x):
            count, index = lax.axis_size("context"), lax.axis_index("context")
            rows = jnp.arange(len(x))
            total, keys = jnp.zeros_like(x), x
            for turn in range(
                count - 1 if self.fault == "ring a turn short" and count > 1 else count
            ):  # ring a turn short
                origin = (index - turn) % count
                seen = (index * len(x) + rows)[:, None] >= (origin * len(x) + rows)[None]
                total = total + (seen * (x @ keys.T) / DIM) @ keys
                if self.fault == "ring backwards":
                    keys = lax.ppermute(
                        keys, "context", [(i, (i - 1) % count) for i in range(count)]
                    )  # ring backwards
                else:
                    keys = lax.ppermute(
                        keys, "context", [(i, (i + 1) % count) for i in range(count)]
                    )
            return total

        return split(local, P("context"), P("context"), "context")(x)
