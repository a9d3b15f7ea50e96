"""Models in plain Equinox, written with no thought of sharding. Each takes one example."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox import nn
from jax import vmap
from jax.nn import gelu

KEY: Any = np.zeros(2, np.uint32)  # only shapes are used, and this starts no backend


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, key=KEY)


class FusedBlock(eqx.Module):
    """One projection for queries, keys and values: in three thirds, or `by_head`."""

    norms: list[nn.LayerNorm]
    qkv: nn.Linear
    out: nn.Linear
    mlp: nn.MLP
    by_head: bool = eqx.field(static=True)

    def __init__(self, dim: int, by_head: bool):
        self.norms, self.by_head = [nn.LayerNorm(dim), nn.LayerNorm(dim)], by_head
        self.qkv, self.out = linear(dim, 3 * dim), linear(dim, dim)
        self.mlp = nn.MLP(dim, dim, 4 * dim, 1, gelu, key=KEY)

    def __call__(self, x: Any) -> Any:
        qkv = vmap(self.qkv)(vmap(self.norms[0])(x))
        if self.by_head:
            q, k, v = jnp.split(qkv.reshape(len(x), 4, -1), 3, -1)
        else:
            q, k, v = (y.reshape(len(x), 4, -1) for y in jnp.split(qkv, 3, -1))
        x += vmap(self.out)(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + vmap(self.mlp)(vmap(self.norms[1])(x))


class GPT(eqx.Module):
    """With tied embeddings, and its layers in a list or `scanned`."""

    table: nn.Embedding
    positions: jax.Array
    blocks: Any

    def __init__(self, scanned: bool):
        self.table, self.positions = nn.Embedding(2048, 128, key=KEY), jnp.zeros((32, 128))
        if scanned:
            self.blocks = eqx.filter_vmap(lambda _: FusedBlock(128, by_head=True))(jnp.arange(3))
        else:
            self.blocks = [FusedBlock(128, by_head=False) for _ in range(2)]

    def __call__(self, tokens: Any) -> Any:
        x = vmap(self.table)(tokens) + self.positions
        if isinstance(self.blocks, list):
            for block in self.blocks:
                x = block(x)
        else:
            arrays, rest = eqx.partition(self.blocks, eqx.is_array)
            x, _ = jax.lax.scan(lambda x, own: (eqx.combine(own, rest)(x), None), x, arrays)
        return x @ self.table.weight.T


class ViT(eqx.Module):
    patches: nn.Conv2d
    token: jax.Array
    attentions: list[nn.MultiheadAttention]
    mlps: list[nn.MLP]
    norm: nn.LayerNorm
    head: nn.Linear

    def __init__(self) -> None:
        self.patches, self.token = nn.Conv2d(3, 96, 4, 4, key=KEY), jnp.zeros((1, 96))
        self.attentions = [nn.MultiheadAttention(6, 96, key=KEY) for _ in range(3)]
        self.mlps = [nn.MLP(96, 96, 192, 1, gelu, key=KEY) for _ in range(3)]
        self.norm, self.head = nn.LayerNorm(96), linear(96, 10)

    def __call__(self, image: Any) -> Any:
        x = jnp.concatenate([self.token, self.patches(image).reshape(96, -1).T])
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            y = vmap(self.norm)(x)
            x += attention(y, y, y)
            x += vmap(mlp)(vmap(self.norm)(x))
        return self.head(x[0])


class Residual(eqx.Module):
    body: nn.Sequential

    def __call__(self, x: Any, key: Any = None) -> Any:
        return x + self.body(x)


class ChannelNorm(eqx.Module):
    norm: nn.LayerNorm

    def __call__(self, x: Any, key: Any = None) -> Any:
        return vmap(vmap(self.norm))(x.T).T


def image_classifier(block: Any) -> nn.Sequential:
    """Two stages of two blocks."""
    layers: list[Any] = []
    for inputs, width in ((3, 64), (64, 128)):
        layers.append(nn.Conv2d(inputs, width, 2, 2, key=KEY))
        layers += [Residual(nn.Sequential(block(width))) for _ in range(2)]
    return nn.Sequential([*layers, nn.Lambda(lambda x: x.mean((1, 2))), linear(128, 10)])


def convnext_block(width: int) -> list[Any]:
    depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width, key=KEY)
    up, down = nn.Conv2d(width, 4 * width, 1, key=KEY), nn.Conv2d(4 * width, width, 1, key=KEY)
    return [depthwise, ChannelNorm(nn.LayerNorm(width)), up, nn.Lambda(gelu), down]


def group_norm_block(width: int) -> list[Any]:
    first, second = (nn.Conv2d(width, width, 3, padding=1, key=KEY) for _ in range(2))
    return [nn.GroupNorm(8, width), first, nn.GroupNorm(8, width), nn.Lambda(gelu), second]


def inverted_block(width: int) -> list[Any]:
    """MobileNet's."""
    up, down = nn.Conv2d(width, 4 * width, 1, key=KEY), nn.Conv2d(4 * width, width, 1, key=KEY)
    depthwise = nn.Conv2d(4 * width, 4 * width, 3, padding=1, groups=4 * width, key=KEY)
    return [up, nn.GroupNorm(8, 4 * width), depthwise, nn.Lambda(gelu), down]


class FourierOperator(eqx.Module):
    lift: nn.Conv1d
    spectra: list[jax.Array]
    bypasses: list[nn.Conv1d]
    project: nn.MLP

    def __init__(self) -> None:
        self.lift, self.project = nn.Conv1d(2, 64, 1, key=KEY), nn.MLP(64, 1, 128, 1, key=KEY)
        self.spectra = [jnp.zeros((64, 64, 16), jnp.complex64) for _ in range(4)]
        self.bypasses = [nn.Conv1d(64, 64, 1, key=KEY) for _ in range(4)]

    def __call__(self, x: Any) -> Any:
        x = self.lift(x)
        for spectrum, bypass in zip(self.spectra, self.bypasses, strict=True):
            modes = jnp.einsum("im,oim->om", jnp.fft.rfft(x)[:, :16], spectrum)
            x = gelu(jnp.fft.irfft(modes, x.shape[-1]) + bypass(x))
        return vmap(self.project)(x.T)


class StateSpace(eqx.Module):
    """A linear recurrent unit, and a gated layer."""

    decay: jax.Array
    b: jax.Array
    c: jax.Array
    gate: nn.Linear
    up: nn.Linear
    down: nn.Linear

    def __init__(self) -> None:
        self.decay = jnp.zeros(128, jnp.complex64)
        self.b, self.c = jnp.zeros((128, 64), jnp.complex64), jnp.zeros((64, 128), jnp.complex64)
        self.gate, self.up, self.down = linear(64, 128), linear(64, 128), linear(128, 64)

    def __call__(self, x: Any, key: Any = None) -> Any:
        def combine(a: Any, b: Any) -> Any:
            return a[0] * b[0], b[0] * a[1] + b[1]

        driven = x @ self.b.T
        decays = jnp.broadcast_to(jnp.exp(self.decay), driven.shape)
        x += (jax.lax.associative_scan(combine, (decays, driven))[1] @ self.c.T).real
        return x + vmap(lambda x: self.down(gelu(self.gate(x)) * self.up(x)))(x)


class Flow(eqx.Module):
    """Affine couplings. It gives an example's negative log-likelihood."""

    couplings: list[nn.MLP]

    def __init__(self) -> None:
        self.couplings = [nn.MLP(8, 16, 256, 2, key=KEY) for _ in range(3)]

    def __call__(self, x: Any) -> Any:
        total = 0
        for coupling in self.couplings:
            shift, scale = jnp.split(coupling(x[:8]), 2)
            x, total = jnp.concatenate([x[8:] * jnp.exp(scale) + shift, x[:8]]), total - scale.sum()
        return total + (x * x).sum() / 2


class NeuralODE(eqx.Module):
    field: nn.MLP

    def __init__(self) -> None:
        self.field = nn.MLP(32, 32, 256, 3, jnp.tanh, key=KEY)

    def __call__(self, x: Any) -> Any:
        import diffrax

        term = diffrax.ODETerm(lambda t, y, _: self.field(y))
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.25, x, max_steps=4).ys[0]


class Laplacian(eqx.Module):
    """Of a scalar field, as in a physics-informed loss."""

    field: nn.MLP

    def __init__(self) -> None:
        self.field = nn.MLP(2, "scalar", 128, 4, jnp.tanh, key=KEY)

    def __call__(self, x: Any) -> Any:
        return jnp.trace(jax.hessian(self.field)(x))


class Recurrent(eqx.Module):
    cell: nn.GRUCell
    head: nn.MLP

    def __init__(self) -> None:
        self.cell, self.head = nn.GRUCell(16, 64, key=KEY), nn.MLP(64, 16, 1024, 1, key=KEY)

    def __call__(self, x: Any) -> Any:
        _, states = jax.lax.scan(lambda h, x: (self.cell(x, h),) * 2, jnp.zeros(64), x)
        return vmap(self.head)(states)


class OperatorNetwork(eqx.Module):
    """A DeepONet. Its input is a function's samples, of which some also serve as query points."""

    branch: nn.MLP
    trunk: nn.MLP

    def __init__(self) -> None:
        self.branch, self.trunk = nn.MLP(100, 128, 128, 3, key=KEY), nn.MLP(1, 128, 128, 3, key=KEY)

    def __call__(self, x: Any) -> Any:
        return vmap(self.trunk)(x[:40, None]) @ self.branch(x)


class LSTM(eqx.Module):
    table: nn.Embedding
    cell: nn.LSTMCell
    head: nn.Linear

    def __init__(self) -> None:
        self.table, self.head = nn.Embedding(1000, 128, key=KEY), linear(128, 1000)
        self.cell = nn.LSTMCell(128, 128, key=KEY)

    def __call__(self, tokens: Any) -> Any:
        def advance(state: Any, x: Any) -> Any:
            state = self.cell(x, state)
            return state, state[0]

        _, outputs = jax.lax.scan(advance, (jnp.zeros(128),) * 2, vmap(self.table)(tokens))
        return vmap(self.head)(outputs)
