"""Checking that a language model gives a text the same logits, however it is fed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from zoo._base import UsageError, check_count, takes
from zoo._generation import Decoder, limits_of, logits_of
from zoo._kernels import Form
from zoo._parallel import batched
from zoo._sharding import arrays_in, mesh_from
from zoo.nn import has_cache, why_uncached
from zoo.testing._check import Check
from zoo.testing._judge import Judge
from zoo.testing._meshes import Meshes
from zoo.testing._mismatch import Difference
from zoo.testing._program import Results, Subject, Watch
from zoo.testing._results import add_given_and_perturbed, weights_and_batch_on

_TEXTS, _SINGLE_TOKENS = 8, 3


class Tokens(NamedTuple):
    """A text, and as many other tokens."""

    text: Int[Array, " time"]
    other: Int[Array, " time"]

    @property
    def surrounded(self) -> Int[Array, " twice"]:
        return jnp.concatenate([self.other[: self.start], self.text, self.other[self.start :]])

    @property
    def start(self) -> int:
        return 2 * len(self.text) // 3

    @property
    def segments(self) -> Int[Array, " twice"]:
        """The text is segment 1."""
        index = jnp.arange(2 * len(self.text))
        return (index >= self.start).astype(jnp.int32) + (index >= self.start + len(self.text))


Logits = Float[Array, "time vocab"]


def _plain(model: Any, tokens: Tokens) -> Logits:
    return logits_of(model, tokens.text)


def _continued(model: Any, tokens: Tokens) -> Logits:
    return logits_of(model, jnp.concatenate(tokens))[: len(tokens.text)]


def _padded(model: Any, tokens: Tokens) -> Logits:
    return model(tokens.surrounded, mask=tokens.segments == 1)[tokens.start :][: len(tokens.text)]


def _packed(model: Any, tokens: Tokens) -> Logits:
    return model(tokens.surrounded, segment_ids=tokens.segments)[tokens.start :][: len(tokens.text)]


def _cached(model: Any, tokens: Tokens) -> Logits:
    """Of the last few tokens: one that ends a prompt, and the others one at a time."""
    decoder = Decoder.of(model, len(tokens.text))
    place, found = decoder.start(None)[0], []
    for part in jnp.split(tokens.text, np.arange(-_SINGLE_TOKENS, 0) + len(tokens.text)):
        logits, place = decoder.advance(place, None, part)
        found.append(logits)
    return jnp.stack(found)


class Way(NamedTuple):
    """Of feeding a text."""

    function: Callable[[Any, Tokens], Logits]
    accusation: str


_WAYS = {
    "output before later tokens": Way(_continued, "sees later tokens"),
    "output amid padding": Way(_padded, "is changed by padding"),
    "output amid packed texts": Way(_packed, "is changed by packing"),
    "output from the cache": Way(_cached, "is wrong with its cache"),
}


def assert_language_model(
    model: Any, meshes: Meshes = None, *, length: int = 12, kernels: Sequence[Form] | None = None
) -> list[Difference]:
    """Checks that no token sees the future, and that padding, packing and caching change nothing.

    Each is compared with the plain call on one device: first on one device, and then on each mesh.
    What a model does not offer, such as `segment_ids`, is left out.

    Args:
        model: from one text's tokens to their logits. It is run in inference mode.
        meshes: one or several; by default a few that cover each axis that the model can use.
        length: of the random texts, which the model also gets at twice that. Make it longer than
            any sliding window.
        kernels: as in `assert_same_outputs`.

    Returns:
        The largest difference of each way of feeding a text, which is its `kind`.

    Raises:
        Mismatch: names the faulty layer and line.
    """
    model = eqx.nn.inference_mode(model)
    vocabulary, limit = limits_of(model, length)
    length = length if limit is None else min(length, limit // 2)
    check_count("length", length, _SINGLE_TOKENS + 1)
    texts = np.random.default_rng(0).integers(0, vocabulary, (2, _TEXTS, length), np.int32)
    tokens: Any = Tokens(*texts)
    kinds = [kind for kind, way in _WAYS.items() if _offers(model, way, tokens)]
    check = Check(_subject(model, tokens, kinds), model, Judge())
    add_given_and_perturbed(check, is_weight=[True] * len(arrays_in(model)))
    return check.on(mesh_from({}), ["reference"]) + check.on_all(meshes, kernels)


def _offers(model: Any, way: Way, tokens: Tokens) -> bool:
    if way.function is _continued:
        return True
    if way.function is _cached:
        part = Decoder.of(model).cached_part
        return has_cache(part) and why_uncached(part) is None
    if not takes(model, "mask" if way.function is _padded else "segment_ids"):
        return False
    try:
        with jax.set_mesh(mesh_from({})):
            eqx.filter_eval_shape(way.function, model, Tokens(tokens.text[0], tokens.other[0]))
    except UsageError:  # one of its layers takes none, and the model says so
        return False
    return True


def _subject(model: Any, tokens: Tokens, kinds: Sequence[str]) -> Subject:
    def each_way(arguments: PyTree, mesh: Mesh, watch: Watch) -> Results:
        model, tokens = watch(arguments[0]), arguments[1]
        return {kind: batched(eqx.Partial(_WAYS[kind].function, model))(tokens) for kind in kinds}

    def plain(arguments: PyTree, mesh: Mesh, watch: Watch) -> Results:
        logits = batched(eqx.Partial(_plain, watch(arguments[0])))(arguments[1])
        last = logits[:, -1 - _SINGLE_TOKENS :]
        return {kind: last if _WAYS[kind].function is _cached else logits for kind in kinds}

    return Subject(
        each_way,
        plain,
        (model, tokens),
        lambda mesh: weights_and_batch_on(mesh, model, None, tokens),
        outside="model",
        baseline="the plain call's",
        starts=_starts(_WAYS[kinds[0]], Tokens(tokens.text[0], tokens.other[0])),
        accusation=_WAYS[kinds[0]].accusation,
        only=lambda kind: _subject(model, tokens, [kind]),
    )


def _starts(way: Way, tokens: Tokens) -> Sequence[int]:
    if way.function is _cached:
        return range(len(tokens.text))
    return [0] if way.function is _continued else [tokens.start]
