"""Comparing trees of arrays, and checking how they are split."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._sharding.annotations import matching, weights_in
from zoo._sharding.layout import layout
from zoo._sharding.mesh import describe, sizes_of
from zoo._sharding.placement import to_host


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest difference in one array, and the largest that would have passed."""

    mesh: str
    kind: str
    name: str
    error: float
    allowed: float


@dataclasses.dataclass
class Comparison:
    """Collects differences, and raises at the first that is too large.

    Another mesh adds the same terms in another order. The rounding error of a sum follows the
    size of its terms, not of its result, so `rtol` is relative to an array's largest element.
    """

    rtol: float
    atol: float
    differences: list[Difference] = dataclasses.field(default_factory=list)

    @classmethod
    def for_precision(cls, dtypes: Sequence[Any], rtol: float | None, atol: float | None) -> Any:
        half = any(jnp.issubdtype(d, jnp.floating) and jnp.dtype(d).itemsize < 4 for d in dtypes)
        # float32 rounds at 1.2e-7 and bfloat16 at 7.8e-3; docs/testing.md has the reasoning.
        default_rtol, default_atol = (6e-2, 2e-3) if half else (1e-4, 1e-6)
        return cls(default_rtol if rtol is None else rtol, default_atol if atol is None else atol)

    def check(self, kind: str, found: PyTree, expected: PyTree, mesh: Mesh, when: str = "") -> None:
        pairs = zip(weights_in(to_host(found)), weights_in(to_host(expected)), strict=True)
        for leaf, reference in pairs:
            subject = f"On the mesh {describe(mesh)}{when}, the {kind} {leaf.path}".rstrip()
            if leaf.shape != reference.shape:
                raise AssertionError(
                    f"{subject} has shape {leaf.shape}, but {reference.shape} on one device."
                )
            a, b = (np.asarray(x.value) for x in (leaf, reference))
            inexact = jnp.issubdtype(a.dtype, jnp.inexact)
            a, b = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (a, b))
            # Masked logits and some optimizers' records are infinite by design; a loss is not.
            same_infinity = np.isinf(b) & (a == b) & (kind in ("output", "optimizer state"))
            a, b = a[~same_infinity], b[~same_infinity]
            for x, where in ((b, "on one device too"), (a, "but finite on one device")):
                if not np.isfinite(x).all():
                    raise AssertionError(f"{subject} holds NaN or infinity, {where}.")
            error, scale = np.abs(a - b).max(initial=0), np.abs(b).max(initial=0)
            allowed = self.atol + self.rtol * scale if inexact else 0.0
            if error > allowed:
                raise AssertionError(
                    f"{subject} differs from one device's by {error:.3g}, where {allowed:.3g} is "
                    f"allowed (atol {self.atol:g} + rtol {self.rtol:g} x its largest value, "
                    f"{scale:.3g})."
                )
            self.differences.append(Difference(describe(mesh), kind, leaf.path, error, allowed))


def check_shards(tree: PyTree, mesh: Mesh) -> None:
    """Fails if a device holds more of an array than its annotation and the mesh allow."""
    sizes = sizes_of(mesh)
    for placement in layout(tree, sizes):
        held = placement.leaf.value.addressable_shards[0].data.shape
        if held != (expected := placement.shard_shape(sizes)):
            raise AssertionError(
                f"On the mesh {describe(mesh)}, {placement.leaf.path} {placement.leaf.shape} is "
                f"not split as it could be: a device holds {held} instead of {expected}."
            )


def check_must_split(model: PyTree, mesh: Mesh, patterns: Sequence[str]) -> None:
    sizes = sizes_of(mesh)
    weights = {leaf.path: leaf for leaf in weights_in(model)}
    for path in (path for pattern in patterns for path in matching(pattern, weights)):
        x: jax.Array = weights[path].value
        parts = x.size // math.prod(x.sharding.shard_shape(x.shape))
        if parts < (wanted := sizes.get("tensor", 1) * sizes.get("fsdp", 1)):
            raise AssertionError(
                f"On the mesh {describe(mesh)}, {path} {x.shape} is not split as it must be: it "
                f"is in {parts} part(s) instead of {wanted}. Its annotation is "
                f"{weights[path].split}; check that, and that its sizes divide."
            )
