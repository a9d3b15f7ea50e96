"""A rough cost for any mesh from one trace, to decide which few are worth compiling."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from zoo._analysis.chips import Chip
from zoo._analysis.compiled import bytes_held
from zoo._analysis.explanation import optimizer_layout, trace
from zoo._analysis.flops import products
from zoo._kernels import without_fused_kernels
from zoo._parallel import microbatch_count
from zoo._sharding import AXES, BATCH_AXES, Placement, count_of, layout, lengths_of, mesh_from
from zoo._train import Step, TrainState

Sizes = Mapping[str, int]


def _signature(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size > 1))


def _own(placement: Placement) -> tuple[int, ...]:
    return _signature(placement.leaf.shape[placement.leaf.layer_axes :])


class Estimator:
    """Each product in the step is put down to the weights that have one of its three shapes."""

    def __init__(self, step: Step, state: TrainState, batch: PyTree, chip: Chip, per_host: int):
        alone = mesh_from({}, [step.mesh.devices.flat[0]])
        with without_fused_kernels():  # which these devices may refuse
            traced = trace(
                dataclasses.replace(step, mesh=alone, accumulation_steps=1), state, batch
            )
        self.state, self.chip, self.examples = state, chip, max(lengths_of(batch), default=1)
        self.per_host = per_host
        self.itemsize = 4 if step.precision(state) is None else 2
        trained = eqx.filter_eval_shape(lambda model: step.partition(model)[0], state.model)
        self.trained = {p.leaf.path for p in layout(trained, {})}
        shapes = {_own(p) for p in layout(state.model, {})}
        self.flops: dict[tuple[int, ...] | None, float] = collections.defaultdict(float)
        self.activations: dict[tuple[int, ...] | None, float] = collections.defaultdict(float)
        for product in products(traced.jaxpr.jaxpr):
            weight = next(
                (s for s in product.shapes if len(_signature(s)) > 1 and _signature(s) in shapes),
                None,
            )
            key = weight and _signature(weight)
            self.flops[key] += product.flops
            others = [math.prod(s) for s in product.shapes if s is not weight] or [0]
            self.activations[key] += min(others) * product.runs * self.itemsize

    def state_bytes(self, sizes: Sizes, split_optimizer: bool | None = None) -> int:
        state = self.state
        if split_optimizer is not None:
            state = dataclasses.replace(state, split_optimizer=split_optimizer)
        return bytes_held(layout(state.model, sizes) + optimizer_layout(state, sizes), sizes)

    def _communicating(self, kind: str, bytes: float, sizes: Sizes, *axes: str) -> float:
        """Over these axes, of which later ones lie on nearer devices."""
        count = count_of(AXES, sizes)
        hosts = (np.arange(count) // self.per_host).reshape([sizes.get(axis, 1) for axis in AXES])
        group = hosts[tuple(slice(None) if axis in axes else 0 for axis in AXES)]
        return self.chip.communicating(kind, bytes, group.size, hosts=len(np.unique(group)))

    def seconds(self, sizes: Sizes) -> float:
        chip, placements = self.chip, layout(self.state.model, sizes)
        ways, stages = count_of(BATCH_AXES, sizes), sizes.get("pipeline", 1)
        tensor, context = sizes.get("tensor", 1), sizes.get("context", 1)
        share = math.ceil(self.examples / ways) / self.examples / context
        parts = microbatch_count(self.examples, ways, stages)
        ticks = parts + stages - 1

        def using(axis: str, key: tuple[int, ...] | None) -> float:
            """The part of the weights of this shape, or of all weights, that the axis splits."""
            like = [p for p in placements if key in (None, _own(p))]
            split = [p for p in like if any(axis in group for group in p.groups)]
            return sum(math.prod(p.leaf.shape) for p in split) / sum(
                math.prod(p.leaf.shape) for p in like
            )

        seconds = 3 * self.state_bytes(sizes) / chip.bandwidth
        for key, flops in self.flops.items():
            split, staged = using("tensor", key), using("pipeline", key)
            mine = share * (1 - staged + staged * ticks / parts / stages)
            moved = self.activations[key] * mine
            seconds += (
                flops * mine * (1 - split + split / tensor) / chip.rate(self.itemsize)
                + moved / chip.bandwidth
            )
            if key is None:  # attention: keys and values go round the ring
                seconds += (context - 1) * moved / 3 / tensor / chip.link
            else:  # one in a layer's three products is followed by an exchange
                seconds += self._communicating("all-reduce", moved / 3 * split, sizes, "tensor")
                routed = moved * using("expert", key) / 2
                seconds += self._communicating("all-to-all", routed, sizes, "expert")
        for p in placements:
            axes = [axis for group in p.groups for axis in group]
            size = math.prod(p.shard_shape(sizes)) * self.itemsize
            runs = ticks if "pipeline" in axes else 1
            if "fsdp" in axes:
                size *= sizes["fsdp"]
                seconds += 2 * runs * self._communicating("all-gather", size, sizes, "fsdp")
            if p.leaf.path in self.trained:
                replicas = ["data", "fsdp", "context", *([] if "expert" in axes else ["expert"])]
                # A reduce-scatter takes half as long as an all-reduce, and a CPU has none.
                half = "fsdp" in axes and chip.scatters
                seconds += runs * self._communicating(
                    "all-reduce", size / (1 + half), sizes, *replicas
                )
        return seconds
