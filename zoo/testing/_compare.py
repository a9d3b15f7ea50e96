"""Comparing trees of arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._kernels import Form, tuned_form
from zoo._sharding import describe, to_host, weights_in


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest difference in one array, and the largest that would have passed."""

    mesh: str
    kind: str
    name: str
    error: float
    allowed: float
    kernels: str


class TooDifferent(AssertionError):
    """A finite difference beyond the tolerance."""


class Inconclusive(TooDifferent):
    """A difference in a model whose gradients rounding alone moves far, on one device too."""


class Trial(NamedTuple):
    """A mesh, and the form of the kernels that runs on it."""

    mesh: Mesh
    kernels: Form

    def describe(self, when: str = "") -> str:
        other = "" if self.kernels == tuned_form() else f", with the {self.kernels} kernels"
        return f"the mesh {describe(self.mesh)}{when}{other}"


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

    def check(
        self, kind: str, found: PyTree, expected: PyTree, trial: Trial, when: str = ""
    ) -> None:
        pairs = zip(weights_in(to_host(found)), weights_in(to_host(expected)), strict=True)
        for leaf, reference in pairs:
            subject = f"On {trial.describe(when)}, the {kind} {leaf.path}".rstrip()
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
                raise TooDifferent(
                    f"{subject} differs from one device's by {error:.3g}, where {allowed:.3g} is "
                    f"allowed (atol {self.atol:g} + rtol {self.rtol:g} x its largest value, "
                    f"{scale:.3g})."
                )
            mesh = describe(trial.mesh)
            self.differences.append(
                Difference(mesh, kind, leaf.path, error, allowed, trial.kernels)
            )
