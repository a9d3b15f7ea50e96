"""Drawing a mesh, and then code for layers and inputs whose sizes it divides."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from hypothesis import strategies as st

from zoo._base import UsageError
from zoo._sharding import BATCH_AXES, COLUMN, FSDP_MIN_MATRIX, REPLICATED, ROW, count_of
from zoo.models import Input
from zoo.testing.strategies._case import Code, call
from zoo.testing.strategies._ingredients import rarely

KEY = Code("key")
_VOCABULARY = 53


def draw_mesh(draw: st.DrawFn, usable: Sequence[str], required: Sequence[str]) -> dict[str, int]:
    """Sizes for some of the `usable` axes. It shrinks to two devices on the first of them."""
    room = min(jax.device_count(), 8)
    if not required:  # mostly the first, which is the one that annotations name
        required = [draw(st.sampled_from(usable)) if draw(st.booleans()) else usable[0]]
    if 2 ** len(required) > room:
        raise UsageError(
            f"A mesh with {', '.join(required)} needs {2 ** len(required)} devices, but there are "
            f"{room}. Call zoo.use_cpu_devices(8) first: in conftest.py, with pytest."
        )
    sizes = {}
    for i, axis in enumerate(required):
        most = room // 2 ** (len(required) - 1 - i)
        sizes[axis] = draw(st.sampled_from([n for n in (2, 3, 4, 8) if n <= most]))
        room //= sizes[axis]
    while room > 1 and (others := [a for a in usable if a not in sizes]) and draw(st.booleans()):
        sizes[draw(st.sampled_from(others))] = size = draw(st.integers(2, min(room, 3)))
        room //= size
    return sizes


class Parts:
    """Draws the parts of one case. In an `awkward` one, any size may be off by one."""

    def __init__(self, draw: st.DrawFn, sizes: dict[str, int], awkward: bool):
        self.draw, self.sizes, self.awkward = draw, sizes, awkward and draw(rarely())
        self.dim = self.width()

    def choose(self, *options: Any) -> Any:
        return self.draw(st.sampled_from(options))

    def some_of(self, **options: Any) -> dict[str, Any]:
        return {name: value for name, value in options.items() if self.draw(st.booleans())}

    def count(self, *axes: str, least: int = 1) -> int:
        """A small number that these axes divide."""
        multiple = count_of(axes, self.sizes)
        number = multiple * (math.ceil(least / multiple) + self.choose(0, 1))
        return number + self.choose(0, 1) if self.awkward else number

    def width(self) -> int:
        """With fsdp, so wide that a square matrix is worth splitting."""
        least = math.isqrt(FSDP_MIN_MATRIX) if "fsdp" in self.sizes else 4
        return self.count("tensor", "fsdp", least=least)

    # Inputs

    def floats(self, *shape: int) -> dict[str, Code]:
        return {"x": call("random.standard_normal", (self.count(*BATCH_AXES), *shape), "f4")}

    def sequences(self, vocabulary: int | None, options: Sequence[str], name: str = "x") -> Any:
        """Tokens, or without a vocabulary vectors; with padding or packing, if among `options`."""
        shape = self.count(*BATCH_AXES), self.count("context", least=self.choose(3, 9))
        if vocabulary is None:
            batch = {name: call("random.standard_normal", (*shape, self.dim), "f4")}
        else:
            batch = {name: call("random.integers", 0, vocabulary, shape)}
        optional = self.some_of(
            mask=Code(f"random.random({shape}) < 0.7"),
            segment_ids=Code(f"np.sort(random.integers(0, 3, {shape}))"),
        )
        return batch | {name: code for name, code in optional.items() if name in options}

    def sequences_with_memory(self) -> dict[str, Code]:
        rows = self.count(*BATCH_AXES)
        return {
            "x": call("random.standard_normal", (rows, 3, self.dim), "f4"),
            "memory": call("random.standard_normal", (rows, 5, self.dim), "f4"),
            **self.some_of(memory_mask=Code(f"random.random({(rows, 5)}) < 0.7")),
        }

    def inputs(self, inputs: Mapping[str, Input]) -> dict[str, Code]:
        """A family's arguments, of which the first is called x."""
        rows, batch = self.count(*BATCH_AXES), dict[str, Code]()
        for name, (shape, vocabulary) in inputs.items():
            if vocabulary is None:
                code = call("random.standard_normal", (rows, *shape), "f4")
            else:
                code = call("random.integers", 0, vocabulary, (rows, *shape))
            batch[name if batch else "x"] = code
        return batch

    # Layers

    def linear(self, inputs: int, outputs: int, splits: Sequence[Any] = (COLUMN, ROW)) -> Code:
        options = self.some_of(use_bias=False, split_bias=True)
        return call("nn.Linear", inputs, outputs, split=self.choose(*splits), **options, key=KEY)

    def conv(self, inputs: int, outputs: int, name: str = "Conv2d") -> Code:
        options = self.some_of(stride=2, use_bias=False, split_bias=True)
        options |= {"padding": self.choose("SAME", 1), "split": self.choose(COLUMN, ROW)}
        if self.draw(rarely()):  # depthwise, if the sizes are equal
            options |= {"groups": math.gcd(inputs, outputs), "split": COLUMN}
        return call(f"nn.{name}", inputs, outputs, self.choose(1, 2, 3), **options, key=KEY)

    def stock_conv(self, inputs: int, outputs: int) -> Code:
        split = self.choose(
            'Split("tensor", None, None, None)', 'Split(None, "tensor", None, None)'
        )
        layer = call("eqx.nn.Conv2d", inputs, outputs, 3, padding=1, key=KEY)
        return call("zoo.annotate", layer, {"weight": Code(split)})

    def embedding(self) -> Code:
        return call("nn.Embedding", _VOCABULARY, self.dim, **self._table_split(), key=KEY)

    def head(self) -> Code:
        return call("nn.OutputHead", self.dim, _VOCABULARY, **self._table_split(), key=KEY)

    def tokens(self, options: Sequence[str]) -> dict[str, Code]:
        return self.sequences(_VOCABULARY, options)

    def _table_split(self) -> dict[str, Any]:
        return {"split": ROW} if self.draw(rarely()) else {}

    def feed_forward(self) -> Code:
        options = self.some_of(gated=True, use_bias=False, split_bias=True)
        return call("nn.FeedForward", self.dim, self.width(), **options, key=KEY)

    def stock_feed_forward(self) -> Code:
        mlp = call("eqx.nn.MLP", self.dim, self.dim, self.width(), 1, Code("jax.nn.gelu"), key=KEY)
        return call("zoo.annotate", mlp, {"layers.0.weight": COLUMN, "layers.1.weight": ROW})

    def experts(self) -> Code:
        count, options = self.count("expert", least=3), self.some_of(capacity_factor=1.0)
        top_k = self.choose(2, 1, count)
        if self.draw(rarely()):
            options["routing"] = Code('nn.Routing(scoring="sigmoid", selection_bias=True)')
            options["shared"] = self.feed_forward()
            options |= self.some_of(shared_gate=True, expert_scales=True)
        elif self.draw(rarely()):
            options |= {"use_bias": True, "clamp": 1.0}
        return call("nn.MixtureOfExperts", self.dim, self.width(), count, top_k, **options, key=KEY)

    def attention(self) -> Code:
        heads = self.count("tensor", least=2)
        # Multi-head, grouped, and with key heads that `tensor` cannot split.
        heads, kv_heads = self.choose(
            (heads, heads), (2 * heads, heads), (heads, 1), (2 * heads, 2)
        )
        options = self.some_of(
            causal=True,
            window=3,
            rotary=Code("nn.Rotary()"),
            qk_norm_eps=1e-6,
            soft_cap=2.0,
            use_bias=True,
            split_bias=True,
        )
        if self.draw(rarely()):  # which takes the place of every tuned kernel
            options["dropout"] = 0.25
        elif self.draw(rarely()):
            options["implementation"] = "splash"
        elif self.draw(rarely()):
            options |= {"sinks": True, **self.some_of(gated=True, keys_as_values=True)}
        size = 16 if "fsdp" in self.sizes else 4
        return call("nn.Attention", self.dim, heads, kv_heads, size, **options, key=KEY)

    def latent_attention(self) -> Code:
        options = self.some_of(query_rank=6, interleaved=True, use_bias=True)
        options |= {
            "kv_rank": 5,
            "content_size": 3,
            "rotary_size": 2,
            "value_size": self.choose(4, 6),
        }
        return call(
            "nn.LatentAttention", self.dim, self.count("tensor", least=2), **options, key=KEY
        )

    def delta_net(self) -> Code:
        heads, size = self.count("tensor", least=2), 16 if "fsdp" in self.sizes else 8
        heads, key_heads = self.choose((heads, heads), (2 * heads, heads), (heads, 1))
        return call("nn.GatedDeltaNet", self.dim, heads, key_heads, size, 8, key=KEY)

    def short_conv(self, name: str = "GatedShortConv") -> Code:
        options = self.some_of(use_bias=True)
        return call(f"nn.{name}", self.dim, self.choose(3, 1, 4), **options, key=KEY)

    def cross_attention(self) -> Code:
        options = self.some_of(use_bias=True, split_bias=True, scale=1.0)
        return call(
            "nn.CrossAttention", self.dim, self.count("tensor", least=2), 4, **options, key=KEY
        )

    def norm(self) -> Code:
        return call(self.choose("nn.RMSNorm", "nn.LayerNorm", "eqx.nn.LayerNorm"), self.dim)

    def block(self) -> Code:
        feed_forward = self.experts
        if "expert" not in self.sizes:
            feed_forward = self.choose(self.feed_forward, self.stock_feed_forward, self.experts)
        options = self.some_of(post_norm=True, dropout=0.25, sequence_parallel=True)
        if self.draw(rarely()):
            options |= self.some_of(after_attention=self.norm(), parallel=True, drop_path=0.25)
        mixer = (
            self.choose(self.delta_net, self.short_conv) if self.draw(rarely()) else self.attention
        )
        return call("nn.Block", mixer(), feed_forward(), self.norm(), self.norm(), **options)

    def stack(self) -> Code:
        layer, depth = Code(f"lambda key: {self.block()}"), self.count("pipeline")
        remat = self.draw(st.sampled_from([True, "products", "offload"]))
        return call("nn.Stack", layer, depth, **self.some_of(remat=remat), key=KEY)

    def any_linear(self, inputs: int, outputs: int) -> Code:
        if self.draw(st.booleans()):
            layer = call("eqx.nn.Linear", inputs, outputs, key=KEY)
            return call("zoo.annotate", layer, {"weight": self.choose(COLUMN, ROW)})
        return self.linear(inputs, outputs, (COLUMN, ROW, REPLICATED))
