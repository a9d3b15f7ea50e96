"""Sending tokens to the devices that hold their experts."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from zoo._kernels import (
    Experts,
    Gating,
    Routed,
    current_form,
    kernel_name,
    kernel_named,
    mix_densely,
    mix_in_groups,
    on_each_device,
    pad_to_multiple,
    running_share,
    varying_axes,
    with_vmap_dimensions,
)
from zoo._sharding import Groups, ambient_sizes, batch_axes, count_of, left_to_the_compiler


def mix_experts(
    tokens: Routed, experts: Experts, gating: Gating, split: Groups, room: int | None
) -> Float[Array, "time dim"]:
    """For each token of one sequence, its experts' results times their shares.

    Args:
        tokens: the sequence, with its choices.
        experts: their weights.
        gating: how their gates act.
        split: the axes that split each dimension of `experts.up`.
        room: if given, no expert is chosen by more of the sequence's tokens.
    """
    with kernel_named(kernel_name()):
        if current_form() == "reference":
            return mix_densely(tokens, experts, gating)
        if any(map(varying_axes, jax.tree.leaves((tokens, experts)))):
            # JAX cannot differentiate a shard_map of ours inside a user's that checks types.
            return mix_in_groups(tokens, experts, gating, tokens.chosen.size)
        mix = _Mix(gating, split[0] == ("expert",), split[1] == ("tensor",), room)
        of_batch = functools.partial(with_vmap_dimensions, mix)
        return left_to_the_compiler(of_batch, tokens, experts, split_as=tokens.x)


@dataclasses.dataclass(frozen=True)
class _Mix:
    """Over a whole batch: each device sorts its own tokens."""

    gating: Gating
    by_expert: bool
    by_width: bool
    room: int | None

    def __call__(self, tokens: Routed, experts: Experts) -> Float[Array, "*batch time dim"]:
        sizes, shape = ambient_sizes(), tokens.x.shape
        count, time = math.prod(shape[:-2]), shape[-2]
        rows, along = batch_axes(sizes), "context" if "context" in sizes else None
        expert, width = "expert" if self.by_expert else None, "tensor" if self.by_width else None

        def padded(a: Array, value: int) -> Array:
            a = pad_to_multiple(a.reshape(count, time, -1), count_of(rows, sizes), value)
            return pad_to_multiple(a, sizes.get("context", 1), value, axis=1)

        tokens = Routed(padded(tokens.x, 0), padded(tokens.chosen, -1), padded(tokens.shares, 0))
        wide, narrow, bias = (expert, width, None), (expert, None, width), (expert, width)
        # The arrays of a quantised weight have its first dimensions.
        of_experts = Experts._make(
            jax.tree.map(lambda x, axes=axes: PartitionSpec(*axes[: x.ndim]), weight)
            for weight, axes in zip(experts, (wide, wide, narrow, bias, bias), strict=True)
        )
        in_specs = PartitionSpec(rows or None, along), of_experts
        out_spec = PartitionSpec(width, rows or None, along)
        parts = on_each_device(self._local, in_specs, out_spec)(tokens, experts)
        # Summed out here: inside, its gradient would be a second all-reduce.
        return parts.sum(0, dtype=parts.dtype)[:count, :time].reshape(shape)

    def _local(self, tokens: Routed, experts: Experts) -> Float[Array, "1 rows time dim"]:
        shape = tokens.x.shape
        tokens = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), tokens)
        if self.by_expert:
            y = self._exchange(tokens, experts, sequences=shape[0])
        else:
            y = mix_in_groups(tokens, experts, self.gating, tokens.chosen.size)
        return y.reshape(1, *shape)

    def _exchange(self, tokens: Routed, experts: Experts, sequences: int) -> Array:
        """A token goes once to each device that has any of its experts, and comes back mixed.

        A round has room for twice a device's even share. Further ones run only if some device gets
        more, so no token is dropped.
        """
        devices, each, length = jax.lax.axis_size("expert"), len(experts.up), len(tokens.x)
        # Without a capacity, all of them may choose one device's experts.
        most = length if self.room is None else min(length, sequences * each * self.room)
        slots = min(most, -(-2 * tokens.chosen.size // devices))
        needed = (tokens.chosen[None] // each == jnp.arange(devices)[:, None, None]).any(-1)
        order = pad_to_multiple(jnp.argsort(~needed)[:, :most], slots, length, axis=1)
        rounds = order.reshape(devices, -1, slots).swapaxes(0, 1)
        mixed = self._round(tokens, experts, rounds[0])
        if len(rounds) == 1:
            return mixed

        def rest(tokens: Routed, experts: Experts) -> Array:
            def add(total: Array, sent: Array) -> tuple[Array, None]:
                return total + jax.checkpoint(self._round)(tokens, experts, sent), None

            return jax.lax.scan(add, jnp.zeros_like(tokens.x), rounds[1:])[0]

        @jax.checkpoint
        def if_needed(overflows: Array, tokens: Routed, experts: Experts) -> Array:
            with running_share(0):
                return jax.lax.cond(
                    overflows, rest, lambda x, _: jnp.zeros_like(x.x), tokens, experts
                )

        return mixed + if_needed(
            jax.lax.pmax(needed.sum(1).max(), "expert") > slots, tokens, experts
        )

    def _round(self, tokens: Routed, experts: Experts, sent: Int[Array, "devices slots"]) -> Array:
        """`sent` has the tokens for each device. One past the last is none."""

        def exchange(a: Float[Array, "devices slots last"]) -> Array:
            return jax.lax.all_to_all(a, "expert", 0, 0)

        def arrived(a: Array, none: int) -> Array:
            return exchange(a.at[sent].get(mode="fill", fill_value=none)).reshape(sent.size, -1)

        first = len(experts.up) * jax.lax.axis_index("expert")
        here = Routed(
            arrived(tokens.x, 0), arrived(tokens.chosen, -1) - first, arrived(tokens.shares, 0)
        )
        results = mix_in_groups(here, experts, self.gating, tokens.chosen.size)
        results = exchange(results.reshape(*sent.shape, -1))
        return jnp.zeros_like(tokens.x).at[sent].add(results, mode="drop")
