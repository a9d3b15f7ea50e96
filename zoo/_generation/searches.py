"""Ways to choose tokens: one at a time, or by keeping several beams."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from zoo._generation.rules import Rules, Scores
from zoo._kernels import widened

_HOPELESS = -1e9  # not minus infinity, so that such beams keep their order


class Sampling(NamedTuple):
    key: PRNGKeyArray
    temperature: Float[ArrayLike, ""]
    top_k: int | None
    top_p: Float[ArrayLike, ""] | None
    min_p: Float[ArrayLike, ""] | None

    def draw(self, scores: Scores, made: Any) -> Int[Array, " rows"]:
        scores = scores / self.temperature
        if self.top_k is not None:
            least = jax.lax.top_k(scores, min(self.top_k, scores.shape[-1]))[0][:, -1:]
            scores = jnp.where(scores >= least, scores, -jnp.inf)
        if self.top_p is not None:
            ranked = -jnp.sort(-scores)
            probabilities = jax.nn.softmax(ranked)
            needed = jnp.cumsum(probabilities, -1) - probabilities < self.top_p
            least = jnp.where(needed, ranked, jnp.inf).min(-1, keepdims=True)
            scores = jnp.where(scores >= least, scores, -jnp.inf)
        if self.min_p is not None:
            least = scores.max(-1, keepdims=True) + jnp.log(self.min_p)
            scores = jnp.where(scores >= least, scores, -jnp.inf)
        return jax.random.categorical(jax.random.fold_in(self.key, made), scores)


class Found(NamedTuple):
    """What a search has so far. A row is a prompt, or each of its beams in turn."""

    made: Int[Array, ""]
    out: Int[Array, "rows room"]
    parents: Int[Array, "batch beams"] | None  # the beam that each continues
    is_done: Bool[Array, " batch"]
    more: Any = None  # the search's own

    @property
    def newest(self) -> Int[Array, " rows"]:
        return self.out[:, self.made - 1]


class OneByOne(NamedTuple):
    """Takes the likeliest token, or draws one."""

    rules: Rules
    sampling: Sampling | None

    @property
    def beams(self) -> int:
        return 1

    def start(self, batch: int, room: int) -> Found:
        return Found(
            jnp.int32(0), jnp.zeros((batch, room), jnp.int32), None, jnp.zeros(batch, bool)
        )

    def extend(self, found: Found, logits: Scores) -> Found:
        scores = self.rules.applied(widened(logits), found.out, found.made)
        new = scores.argmax(-1) if self.sampling is None else self.sampling.draw(scores, found.made)
        out, has_ended = self.rules.written(found.out, found.made, new.astype(jnp.int32))
        out = jnp.where(found.is_done[:, None], found.out, out)
        return Found(found.made + 1, out, None, found.is_done | has_ended)

    def result(self, found: Found) -> Int[Array, "batch room"]:
        return found.out


class _Ranking(NamedTuple):
    running: Float[Array, "batch beams"]  # the sum of each beam's scores
    ended: Int[Array, "batch beams room"]  # the best texts that have ended, the best first
    scores: Float[Array, "batch beams"]  # theirs, with the length penalty
    is_real: Bool[Array, "batch beams"]


class Beams(NamedTuple):
    """Beam search, with the ranking and the ending of transformers'."""

    rules: Rules
    beams: int
    length_penalty: Float[ArrayLike, ""]
    early_stopping: bool | str

    def start(self, batch: int, room: int) -> Found:
        shape = (batch, self.beams)
        hopeless, out = (
            jnp.full(shape, _HOPELESS, jnp.float32),
            jnp.zeros((*shape, room), jnp.int32),
        )
        ranking = _Ranking(hopeless.at[:, 0].set(0), out, hopeless, jnp.zeros(shape, bool))
        parents, is_done = jnp.zeros(shape, jnp.int32), jnp.zeros(batch, bool)
        return Found(jnp.int32(0), out.reshape(-1, room), parents, is_done, ranking)

    def extend(self, found: Found, logits: Scores) -> Found:
        ranking, made = found.more, found.made + 1
        batch, beams, room = ranking.ended.shape
        scores = self.rules.applied(jax.nn.log_softmax(widened(logits)), found.out, found.made)
        totals = (ranking.running.reshape(-1, 1) + scores.astype(jnp.float32)).reshape(batch, -1)
        # So many that there are enough to go on with, even if each beam's best ones end it.
        count = min(max(2, 1 + len(jnp.asarray(self.rules.ends))) * beams, totals.shape[1])
        totals, best = jax.lax.top_k(totals, count)
        parents, new = jnp.divmod(best, scores.shape[1])
        out = taken(found.out.reshape(batch, beams, room), parents).reshape(-1, room)
        out, has_ended = self.rules.written(out, found.made, new.ravel())
        out, has_ended = out.reshape(batch, count, room), has_ended.reshape(batch, count)

        running, going_on = jax.lax.top_k(totals + has_ended * _HOPELESS, beams)
        is_kept = has_ended & (jnp.arange(count) < beams)[None] & ~found.is_done[:, None]
        final = jnp.where(is_kept, totals / made**self.length_penalty, -jnp.inf)
        final, kept = jax.lax.top_k(jnp.concatenate([ranking.scores, final], 1), beams)
        ended = taken(jnp.concatenate([ranking.ended, out], 1), kept)
        is_real = taken(jnp.concatenate([ranking.is_real, is_kept], 1), kept)
        ranking = _Ranking(running, ended, final, is_real)
        is_done = found.is_done | has_ended.all(1) | self._is_settled(ranking, made)
        out = taken(out, going_on).reshape(-1, room)
        return Found(made, out, taken(parents, going_on), is_done, ranking)

    def _is_settled(self, ranking: _Ranking, made: Array) -> Bool[Array, " batch"]:
        """Whether there are enough texts, and the best beam is not expected to beat the worst."""
        length = made
        if self.early_stopping == "never":
            length = jnp.where(jnp.asarray(self.length_penalty) > 0, self.rules.counts, made)
        could_win = ranking.running[:, 0] / length**self.length_penalty > ranking.scores[:, -1]
        return ranking.is_real.all(1) & (~could_win | (self.early_stopping is True))

    def result(self, found: Found) -> Int[Array, "batch room"]:
        return found.more.ended[:, 0]


Search = OneByOne | Beams


def taken(x: Array, indices: Int[Array, "batch count"]) -> Array:
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(x, indices)
