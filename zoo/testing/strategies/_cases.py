"""Strategies for whole cases."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
from hypothesis import strategies as st

from zoo import nn
from zoo._base import UsageError, takes
from zoo._sharding import parts_of, usable_axes, weights_in
from zoo.models import Family, image_side, inputs_of
from zoo.models import families as registered_families
from zoo.testing.strategies._case import Case, Code, call
from zoo.testing.strategies._ingredients import OPTIMIZERS, rarely
from zoo.testing.strategies._parts import KEY, Parts, draw_mesh

_COMMON = ("tensor", "fsdp", "data")
_ALL = (*_COMMON, "context", "expert", "pipeline")
_MASKS = ("mask", "segment_ids")

# For each layer: the axes that it uses, and how to draw it and its batch.
_LAYERS: dict[type, tuple[tuple[str, ...], Callable[[Parts], tuple[Code, dict[str, Code]]]]] = {
    nn.Linear: (_COMMON, lambda p: (p.linear(p.dim, p.width()), p.sequences(None, ()))),
    nn.Conv2d: (_COMMON, lambda p: (p.conv(p.dim, p.width()), p.floats(p.dim, 5, 4))),
    nn.Conv1d: (_COMMON, lambda p: (p.conv(p.dim, p.width(), name="Conv1d"), p.floats(p.dim, 7))),
    nn.Embedding: (_COMMON, lambda p: (p.embedding(), p.tokens(()))),
    nn.OutputHead: (_COMMON, lambda p: (p.head(), p.sequences(None, ()))),
    nn.FeedForward: (_COMMON, lambda p: (p.feed_forward(), p.sequences(None, ()))),
    nn.Attention: ((*_COMMON, "context"), lambda p: (p.attention(), p.sequences(None, _MASKS))),
    nn.LatentAttention: (
        (*_COMMON, "context"),
        lambda p: (p.latent_attention(), p.sequences(None, _MASKS)),
    ),
    nn.GatedDeltaNet: ((*_COMMON, "context"), lambda p: (p.delta_net(), p.sequences(None, _MASKS))),
    nn.GatedShortConv: (
        (*_COMMON, "context"),
        lambda p: (p.short_conv(), p.sequences(None, _MASKS)),
    ),
    nn.ShortConv: (
        (*_COMMON, "context"),
        lambda p: (p.short_conv("ShortConv"), p.sequences(None, _MASKS)),
    ),
    nn.CrossAttention: (_COMMON, lambda p: (p.cross_attention(), p.sequences_with_memory())),
    nn.MixtureOfExperts: (
        (*_COMMON, "expert"),
        lambda p: (p.experts(), p.sequences(None, ["mask"])),
    ),
    nn.Block: ((*_COMMON, "context", "expert"), lambda p: (p.block(), p.sequences(None, _MASKS))),
    nn.Stack: (_ALL, lambda p: (p.stack(), p.sequences(None, _MASKS))),
    nn.LayerNorm: (("data",), lambda p: (call("nn.LayerNorm", p.dim), p.sequences(None, ()))),
    nn.RMSNorm: (("data",), lambda p: (call("nn.RMSNorm", p.dim), p.sequences(None, ()))),
    nn.LayerScale: (("data",), lambda p: (call("nn.LayerScale", p.dim), p.sequences(None, ()))),
    nn.BatchNorm: (("data",), lambda p: (call("nn.BatchNorm", p.dim), p.floats(p.dim, 5))),
}


def _axes_of(model: Any) -> list[str]:
    usable = usable_axes(model)
    return [axis for axis in _ALL if axis in usable]


def layers(
    layer: Callable[..., Any] | None = None,
    *,
    input_shape: Callable[[int], tuple[int, ...]] | None = None,
    axes: Sequence[str] = (),
    awkward: bool = True,
) -> st.SearchStrategy[Case]:
    """Cases of one layer. The mesh is drawn first, and then sizes that it divides.

    Args:
        layer: a class of `zoo.nn`, whose options are drawn too; by default any of them. Or your
            own class or function, which is called as `layer(dim, key=key)`.
        input_shape: for your own layer, from `dim` to the shape of one example. By default that is
            `(time, dim)`, sometimes with a `mask` and `segment_ids` if the layer takes them.
        axes: those that every mesh must have. Others that the layer uses are added at random.
        awkward: whether about one case in five has sizes and batches that may not divide.

    Example:
        `@given(strategies.layers(MyLayer))`, and in the test, `case.assert_same_training()`.
    """

    @st.composite
    def ours(draw: st.DrawFn) -> Case:
        fitting = [cls for cls, (usable, _) in _LAYERS.items() if set(axes) <= set(usable)]
        cls: Any = layer or draw(st.sampled_from(fitting))
        usable, make = _LAYERS[cls]
        parts = Parts(draw, draw_mesh(draw, usable, axes), awkward)
        model, batch = make(parts)
        return Case(_sizes=parts.sizes, _model=model, _batch=batch)

    @st.composite
    def theirs(draw: st.DrawFn, make: Callable[..., Any]) -> Case:
        sample = eqx.filter_eval_shape(make, 48, key=jax.random.key(0))
        parts = Parts(draw, draw_mesh(draw, _axes_of(sample), axes), awkward)
        if input_shape is None:
            batch = parts.sequences(None, [name for name in _MASKS if takes(sample, name)])
        else:
            batch = parts.floats(*input_shape(parts.dim))
        model = call(make.__name__, parts.dim, key=KEY)
        return Case(
            _sizes=parts.sizes, _model=model, _batch=batch, _imports=(make,), _own_weights=True
        )

    if layer is None or layer in _LAYERS:
        return ours()
    if not getattr(layer, "__name__", "").isidentifier():
        raise UsageError(
            "A failure prints code that calls the layer by name, so give a class or a function "
            "made with def, not a lambda or a partial."
        )
    return theirs(layer)


def models(*, axes: Sequence[str] = (), awkward: bool = True) -> st.SearchStrategy[Case]:
    """Cases of models for vectors, images or tokens, composed of zoo's layers and stock ones.

    Args:
        axes: those that every mesh must have.
        awkward: as in `layers`.
    """

    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        parts = Parts(draw, draw_mesh(draw, _ALL, axes), awkward)
        compose = _token_model
        if parts.sizes.keys() <= set(_COMMON):
            compose = parts.choose(_vector_model, _image_model, _token_model)
        model, batch = compose(parts)
        return Case(_sizes=parts.sizes, _model=model, _batch=batch)

    return cases()


def _vector_model(parts: Parts) -> tuple[Code, dict[str, Code]]:
    width, chain = parts.dim, []
    for _ in range(parts.choose(1, 2, 3)):
        inputs, width = width, parts.width()
        between = parts.choose("eqx.nn.Lambda(jax.nn.gelu)", "eqx.nn.Dropout(0.25)")
        chain += [parts.any_linear(inputs, width), Code(between)]
    return call("eqx.nn.Sequential", chain), parts.floats(parts.dim)


def _image_model(parts: Parts) -> tuple[Code, dict[str, Code]]:
    width, chain = parts.dim, []
    for _ in range(parts.choose(1, 2)):
        inputs, width = width, parts.width()
        chain.append(parts.choose(parts.conv, parts.stock_conv)(inputs, width))
        between = (
            "eqx.nn.Lambda(jax.nn.gelu)",
            f"nn.BatchNorm({width})",
            f"eqx.nn.GroupNorm(1, {width})",
        )
        chain.append(Code(parts.choose(*between)))
    return call("eqx.nn.Sequential", chain), parts.floats(parts.dim, 9, 10)


def _token_model(parts: Parts) -> tuple[Code, dict[str, Code]]:
    body = parts.stack if "pipeline" in parts.sizes else parts.choose(parts.block, parts.stack)
    chain = [parts.embedding(), body()]
    if parts.draw(st.booleans()):
        chain += [parts.any_linear(parts.dim, parts.dim), parts.norm()]
    return call("strategies.Chain", [*chain, parts.head()]), parts.tokens(_MASKS)


def families(
    family: Family | None = None, *, axes: Sequence[str] = (), awkward: bool = True
) -> st.SearchStrategy[Case]:
    """Cases of a family's `example`. A decoder's loss is `zoo.losses.language_modeling`.

    Args:
        family: by default, any registered one that has an `example`.
        axes: those that every mesh must have.
        awkward: as in `layers`.
    """

    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        chosen = family or draw(st.sampled_from([f for f in registered_families() if f.example]))
        if chosen.example is None:
            raise UsageError(f"The family of {chosen.model.__name__} has no `example` to draw.")
        sample = eqx.filter_eval_shape(chosen.model, chosen.example(2), key=jax.random.key(0))
        parts = Parts(draw, draw_mesh(draw, _axes_of(sample), axes), awkward)
        multiple = math.lcm(*(n for axis, n in parts.sizes.items() if axis != "data"), 2)
        config = chosen.example(multiple + 1 if parts.awkward else multiple)
        case = Case(
            _sizes=parts.sizes,
            _model=call(chosen.model.__name__, config, key=KEY),
            _batch={},
            _imports=(chosen.model, *dict.fromkeys(_classes_in(config))),
        )
        if chosen.kind not in ("encoder", "decoder"):
            inputs = inputs_of(
                chosen.kind, config, parts.count("context", least=3), image_side(config, 16)
            )
            return dataclasses.replace(case, _batch=parts.inputs(inputs))
        options = [name for name in _MASKS if takes(sample, name)]
        if chosen.kind == "encoder":
            return dataclasses.replace(case, _batch=parts.sequences(config.vocab_size, options))
        batch = parts.sequences(config.vocab_size, options, "tokens")
        return dataclasses.replace(case, _batch=batch, _loss=Code("zoo.losses.language_modeling"))

    return cases()


def _classes_in(config: Any) -> Iterator[type]:
    """Those that the config's repr names."""
    if dataclasses.is_dataclass(config):
        yield type(config)
        for value in vars(config).values():
            yield from _classes_in(value)


def with_trainer_options(cases: st.SearchStrategy[Case]) -> st.SearchStrategy[Case]:
    """Adds an optimizer, and at random its split, accumulation, bfloat16, frozen weights or LoRA.

    Args:
        cases: from `layers`, `models` or `families`.
    """

    @st.composite
    def with_options(draw: st.DrawFn) -> Case:
        case, options = draw(cases), dict[str, Any]()
        model, optimizer = case._model, Code(draw(st.sampled_from(OPTIMIZERS)))
        if draw(st.booleans()):
            options["accumulation_steps"] = draw(st.integers(2, 3))
        if draw(st.booleans()):
            options["split_optimizer"] = True
        # In bfloat16, a router's near-tie falls either way.
        experts = parts_of(case.model, nn.MixtureOfExperts).values()
        if all(e.top_k == e.up.shape[-3] for e in experts) and draw(rarely()):
            options["compute_dtype"] = "bfloat16"
        shapes = sorted({leaf.shape for leaf in weights_in(case.model) if not leaf.is_state})
        frozen = draw(st.sampled_from(["nothing", "a shape", "all but adapters"]))
        if frozen == "a shape" and len(shapes) > 1:
            shape = draw(st.sampled_from(shapes))
            options["trainable"] = Code(f"lambda x: eqx.is_array(x) and x.shape != {shape}")
        if frozen == "all but adapters" and parts_of(case.model, (nn.Linear, eqx.nn.Linear)):
            model = call("zoo.lora.apply", model, "**", 2, key=KEY)
            options["trainable"] = Code("zoo.lora.trainable(model)")
        return dataclasses.replace(case, _model=model, _optimizer=optimizer, _options=options)

    return with_options()
