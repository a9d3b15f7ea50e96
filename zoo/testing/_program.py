"""What is checked, and its program for one mesh."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from zoo._base import UsageError
from zoo._kernels import Form, tuned_form, using
from zoo._sharding import arrays_in, describe, mesh_from, put, shape_of, weights_in, with_arrays
from zoo.nn import build_global_tables, has_global_tables
from zoo.testing._rewriting import (
    Rewriter,
    equations_in,
    sums_in_half_precision,
    sums_over_one_device,
)
from zoo.testing._values import epsilon

Results = dict[str, PyTree]  # by their kind, such as "loss" or "gradient of"
Watch = Callable[[Any], Any]  # is applied to each model, so that a fault can be located in it
Function = Callable[[PyTree, Mesh, Watch], Results]


class Trial(NamedTuple):
    """A mesh, and the form of the kernels that runs on it."""

    mesh: Mesh
    kernels: Form

    @classmethod
    def of_reference(cls) -> "Trial":
        return cls(mesh_from({}), "reference")

    def briefly(self) -> str:
        return self.describe().removeprefix("the mesh ")

    def describe(self, when: str = "") -> str:
        is_usual = self.kernels in (tuned_form(), "reference")
        where = "one device" if self.mesh.size == 1 else f"the mesh {describe(self.mesh)}"
        return f"{where}{when}" + ("" if is_usual else f", with the {self.kernels} kernels")


@dataclasses.dataclass(frozen=True)
class Subject:
    """A function that must give on every mesh what `reference` gives on one device.

    Attributes:
        arguments: as shapes or arrays. The values come from each `Point`.
        shardings: of the arguments' arrays.
        outside: the name for the code around the models.
        baseline: the name for what `reference` gives.
        inspect: gets the arguments and the results as they lie on a mesh, and may raise.
        fixed_randomness: whether every random draw is to give the same number.
        holds_updates: whether a result may be an argument with a small change.
        starts: if one function gives its layers longer texts than the other: where in those the
            shorter ones may begin.
        accusation: what to say of a faulty layer.
        uncast: if the function casts the weights to half precision, one that does not.
        only: from one kind of result to a subject that computes no other.
    """

    function: Function
    reference: Function
    arguments: PyTree
    shardings: Callable[[Mesh], list[NamedSharding]]
    outside: str = "function"
    baseline: str = "one device's"
    inspect: Callable[[PyTree, Results, Mesh], None] = lambda *_: None
    fixed_randomness: bool = False
    holds_updates: bool = False
    starts: Sequence[int] = ()
    accusation: str = "is wrong"
    uncast: Function | None = None
    only: Callable[[str], "Subject"] | None = None


class Name(NamedTuple):
    """Of one array of the results."""

    kind: str
    path: str

    def __str__(self) -> str:
        return f"{self.kind} {self.path}".rstrip()


class Program:
    """One trace of a function, which runs as it is or in higher precision."""

    def __init__(
        self, subject: Subject, function: Function, trial: Trial, watch: Watch | None = None
    ):
        self.subject, self.trial = subject, trial
        self.shardings = subject.shardings(trial.mesh)
        self._shapes = list(map(shape_of, arrays_in(subject.arguments), self.shardings))
        self._compiled: dict[bool, Any] = {}
        self._rewritten: dict[bool, jax.stages.Traced] = {}
        self._rewriters = {
            wide: Rewriter(_widest() if wide else None, subject.fixed_randomness)
            for wide in (False, True)
        }

        def flat(arrays: list[Any]) -> list[Any]:
            arguments = with_arrays(subject.arguments, arrays)
            results = function(arguments, trial.mesh, watch or (lambda model: model))
            self._results = {
                kind: with_arrays(tree, list(map(shape_of, arrays_in(tree))))
                for kind, tree in results.items()
            }
            return arrays_in(list(results.values()))

        if has_global_tables(subject.arguments):
            build_global_tables(flat, list(map(shape_of, arrays_in(subject.arguments))))
        with self.running(), _explaining_other_meshes():
            self._traced = jax.jit(flat).trace(self._shapes)
        self.jaxpr = self._traced.jaxpr
        leaves = [(kind, x) for kind, tree in self._results.items() for x in weights_in(tree)]
        self.names = [Name(kind, leaf.path) for kind, leaf in leaves]
        self.shapes = [leaf.value for _, leaf in leaves]

    @contextlib.contextmanager
    def running(self, wide: bool = False) -> Iterator[None]:
        """By default, accelerators compute float32 products with fewer bits than CPUs do."""
        precision = None if jax.default_backend() == "cpu" else "highest"
        with (
            jax.set_mesh(self.trial.mesh),
            using(self.trial.kernels),
            jax.default_matmul_precision(precision),
            jax.enable_x64(wide or jax.config.jax_enable_x64),  # type: ignore[attr-defined]
        ):
            yield

    def run(self, arrays: Sequence[Any], wide: bool = False) -> list[jax.Array]:
        """The results, on the mesh."""
        if wide not in self._compiled:
            traced = self.rewritten(wide) if wide or self._must_be_rewritten() else self._traced
            with self.running(wide):
                self._compiled[wide] = traced.lower().compile(self._compiler_options(wide))
        with self.running(wide):
            placed = list(map(put, self.widened(arrays) if wide else arrays, self.shardings))
            results = jax.block_until_ready(self._compiled[wide](placed))
        if not wide:
            arguments = with_arrays(self.subject.arguments, placed)
            self.subject.inspect(arguments, self.unflatten(results), self.trial.mesh)
        return results

    def unflatten(self, results: Sequence[Any]) -> Results:
        trees = with_arrays(list(self._results.values()), list(results))
        return dict(zip(self._results, trees, strict=True))

    def widened(self, arrays: Sequence[Any]) -> list[Any]:
        type_for = self._rewriters[True].type_for
        return [x.astype(type_for(x.dtype)) if isinstance(x, np.ndarray) else x for x in arrays]

    def rewritten(self, wide: bool) -> jax.stages.Traced:
        if wide not in self._rewritten:
            self._rewritten[wide] = self._rewrite(wide)
        return self._rewritten[wide]

    def _rewrite(self, wide: bool) -> jax.stages.Traced:
        rewriter = self._rewriters[wide]
        with self.running(wide):
            shapes = [
                jax.ShapeDtypeStruct(x.shape, rewriter.type_for(x.dtype), sharding=x.sharding)
                for x in self._shapes
            ]
            return jax.jit(lambda arrays: rewriter.run(self.jaxpr, arrays)).trace(shapes)

    @functools.cached_property
    def coarsest_rounding(self) -> float:
        """Of float32, and of all the types that it computes in."""
        avals = [x.aval for equation in equations_in(self.jaxpr) for x in equation.outvars]
        dtypes = {np.float32, *(aval.dtype for aval in avals if hasattr(aval, "dtype"))}
        return max(map(epsilon, dtypes))

    @functools.cached_property
    def sums_over_one_device(self) -> bool:
        return any(map(sums_over_one_device, equations_in(self.jaxpr)))

    def rounding_beside(self, other: "Program") -> float:
        """The relative error that higher precision leaves between the two.

        If only one of them multiplies by a third, that has been rounded before we see it.
        """
        for program in (self, other):
            program.rewritten(True)
        unshared = self._rewriters[True].rounded ^ other._rewriters[True].rounded
        dtypes = [_widest(), *(dtype for dtype, _ in unshared)]
        return max(self.rounding_left, other.rounding_left, *map(epsilon, dtypes))

    @property
    def rounding_left(self) -> float:
        """Of the operations that stay as they are in higher precision, or 0."""
        self.rewritten(True)
        return max(map(epsilon, self._rewriters[True].narrow), default=0.0)

    def _compiler_options(self, wide: bool) -> dict[str, Any]:
        """A small program in higher precision takes far longer to optimise than to run."""
        is_small = sum(x.size for x in self._shapes) < 2**20
        is_hurried = wide and is_small and jax.default_backend() == "cpu"
        return {"xla_backend_optimization_level": 0} if is_hurried else {}

    def _must_be_rewritten(self) -> bool:
        is_placed = any(isinstance(x, jax.Array) and x.committed for x in self.jaxpr.consts)
        may_abort = any(map(sums_in_half_precision, equations_in(self.jaxpr)))
        return self.subject.fixed_randomness or is_placed or may_abort or self.sums_over_one_device


def _widest() -> np.dtype:
    return np.dtype(np.float32 if jax.default_backend() == "tpu" else np.float64)


@contextlib.contextmanager
def _explaining_other_meshes() -> Iterator[None]:
    """The check runs on meshes of its own, which JAX refuses to mix with the user's."""
    try:
        yield
    except ValueError as error:
        if "mesh passed to shard_map" in str(error):
            raise UsageError(
                "A shard_map is bound to one mesh, so it cannot run on one device to be compared. "
                "Leave out its mesh=. It then takes the mesh that is set, as the Trainer does. On "
                "JAX 0.10 it keeps the first one, so call jax.shard_map inside your function."
            ) from error
        if "cannot change the size of the mesh" in str(error):
            raise UsageError(
                "The function uses an array or a sharding that belongs to one mesh. Pass such "
                "arrays as arguments, or copy them first with zoo.to_host. For the mesh itself, "
                "use jax.sharding.get_abstract_mesh()."
            ) from error
        raise
