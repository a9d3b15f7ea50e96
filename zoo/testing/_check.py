"""Comparing a function on meshes with one device, at several values of its arguments."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._base import ShardingWarning, UsageError, printable, warn
from zoo._kernels import Form
from zoo._sharding import describe, sizes_of, warn_idle_axes, with_arrays
from zoo.testing import _meshes as meshes
from zoo.testing._judge import Expected, Judge, Verdict, first_undefined, is_finite
from zoo.testing._locating import locate
from zoo.testing._mismatch import Difference, Mismatch
from zoo.testing._program import Program, Subject, Trial
from zoo.testing._values import is_half, on_host, without_half

_SUM_OVER_ONE = (
    "On {}, a shard_map sums over an axis of size 1. The check leaves that sum out, but XLA "
    "cannot compile it for training. Skip the shard_map where its axis has size 1."
)


class Point(NamedTuple):
    when: str  # as in " at step 2"
    expected: Expected


class Failure(NamedTuple):
    program: Program
    point: Point
    verdict: Verdict


class Check:
    """One device runs each point once, for all meshes. `model` says which axes are of use."""

    def __init__(self, subject: Subject, model: PyTree, judge: Judge):
        self.subject, self.model, self.judge = subject, model, judge
        self.reference = Program(subject, subject.reference, Trial.of_reference())
        if not self.reference.names:
            raise UsageError(
                f"The {subject.outside} returns no array, so there is nothing to compare."
            )
        self.points: list[Point] = []

    def add(self, when: str, arrays: Sequence[Any]) -> Expected:
        expected = Expected(self.reference, arrays)
        if name := first_undefined(expected):
            raise Mismatch(
                f"On one device{when}, the {name} holds NaN or infinity, so nothing can be "
                "compared with it.",
                mesh=self.reference.trial.mesh,
            )
        self.points.append(Point(when, expected))
        return expected

    def add_perturbed(self, perturb: Callable[[float], Sequence[Any]]) -> None:
        """As far from the given weights as the model stays finite."""
        for size in (0.5, 0.05, 0.005):
            if is_finite(expected := Expected(self.reference, perturb(size))):
                self.points.append(Point(" with perturbed weights", expected))
                return

    @functools.cached_property
    def axes_used_by_hand(self) -> list[str]:
        with _quiet():
            return meshes.find_axes_used_by_hand(self.reference, self._program)

    def on_all(self, given: meshes.Meshes, kernels: Sequence[Form] | None) -> list[Difference]:
        forms = meshes.listed_kernels(kernels)
        if given is not None:
            return [d for mesh in meshes.listed_meshes(given) for d in self.on(mesh, forms)]
        usual = meshes.usual_meshes(self.model, self.axes_used_by_hand)
        return [d for _, found in self.on_those_that_fit(usual, forms) for d in found]

    def on_those_that_fit(
        self, chosen: Sequence[Mesh], forms: Sequence[Form]
    ) -> Iterator[tuple[Mesh, list[Difference]]]:
        """We chose these meshes, some to be awkward. A `shard_map` may refuse their sizes."""
        refusals: dict[str, Exception] = {}
        tried: set[str] = set()
        for mesh in chosen:
            try:
                with _quiet():
                    found = self.on(mesh, forms)
            except (ValueError, TypeError) as error:
                by_hand = [axis for axis in sizes_of(mesh) if axis in self.axes_used_by_hand]
                if not by_hand or not meshes.does_not_divide(error):
                    raise
                refusals |= dict.fromkeys(by_hand, error)
                continue
            tried.update(sizes_of(mesh))
            yield mesh, found
        for axis in refusals.keys() - tried:
            refusals[axis].add_note(f"No mesh that the check chose could use {axis}. Pass meshes=.")
            raise refusals[axis]

    def on(self, mesh: Mesh, forms: Sequence[Form]) -> list[Difference]:
        """Raises `Mismatch` at the first point that differs."""
        differences, coarse = [], set()
        for form in forms:
            with _naming(trial := Trial(mesh, form)):
                program = self._program(trial)
                warn_idle_axes(self.model, mesh, meshes.axes_used_by_hand(program))
                if program.sums_over_one_device:
                    warn(_SUM_OVER_ONE.format(describe(mesh)), ShardingWarning, stacklevel=1)
                self._check_shapes(program)
                for point in self.points:
                    if (verdict := self.judge(program, point.expected)).wrong:
                        raise self._mismatch(Failure(program, point, verdict))
                    coarse |= {form} if verdict.is_coarse else set()
                    differences += [
                        Difference(describe(mesh), *row.name, row.error, row.allowed, form)
                        for row in verdict.rows
                    ]
        if coarse and self._in_float32:
            self._in_float32.on(mesh, sorted(coarse))
        return differences

    @functools.cached_property
    def _in_float32(self) -> "Check | None":
        """The same check without half precision, in which a constant 1% off looks like rounding."""
        subject, given = self.subject, on_host(self.subject.arguments)
        if subject.uncast is None and not any(map(is_half, given)):
            return None
        subject = dataclasses.replace(
            subject,
            function=subject.uncast or subject.function,
            reference=subject.uncast or subject.reference,
            arguments=with_arrays(subject.arguments, without_half(given)),
            uncast=None,
            only=None,
        )
        try:
            check = Check(subject, self.model, self.judge)
        except TypeError:  # the user's code insists on its types
            return None
        for when, expected in self.points:
            check.add(f"{when} in float32", without_half(expected.arrays))
        return check

    def _program(self, trial: Trial) -> Program:
        return Program(self.subject, self.subject.function, trial)

    def _check_shapes(self, program: Program) -> None:
        found, expected = (
            [(name, x.shape) for name, x in zip(p.names, p.shapes, strict=True)]
            for p in (program, self.reference)
        )
        for (name, shape), (_, wanted) in zip(found, expected, strict=False):
            if shape != wanted:
                raise Mismatch(
                    f"On {program.trial.describe()}, the {name} has shape {shape}, but "
                    f"{self.subject.baseline} has {wanted}.",
                    mesh=program.trial.mesh,
                )
        if len(found) != len(expected):
            raise Mismatch(
                f"On {program.trial.describe()}, there are {len(found)} arrays among the results, "
                f"but {len(expected)} in {self.subject.baseline}.",
                mesh=program.trial.mesh,
            )

    def _mismatch(self, failure: Failure) -> Mismatch:
        symptom = self._symptom(failure)
        if jax.process_count() > 1:  # locating reads every device
            return Mismatch(symptom, mesh=failure.program.trial.mesh)
        with _quiet():
            program, point, verdict = self._smallest(failure)
            try:
                fault = locate(program, point.expected, verdict)
            except Exception as error:  # whatever stops the search, the difference stands
                reason = str(error).partition("\n")[0]
                message = f"{symptom}\nThe fault could not be located: {reason}"
                mismatch = Mismatch(printable(message), mesh=program.trial.mesh)
                mismatch.__cause__ = error
                return mismatch
        return Mismatch(
            printable(f"{fault.message}\n{symptom}"),
            layer=fault.layer,
            direction=fault.direction,
            source=fault.source,
            mesh=program.trial.mesh,
        )

    def _smallest(self, failure: Failure) -> Failure:
        trial = failure.program.trial
        for mesh in meshes.smaller_meshes(trial.mesh):
            is_reference = mesh.size == 1 and self.subject.function is self.subject.reference
            if is_reference and trial.kernels == "reference":
                continue
            with contextlib.suppress(Exception):  # it takes no such mesh
                program = self._program(Trial(mesh, trial.kernels))
                verdict = self.judge.again(program, failure.point.expected, failure.verdict)
                if verdict.wrong:
                    return self._smallest(Failure(program, failure.point, verdict))
        return failure

    def _symptom(self, failure: Failure) -> str:
        row, baseline = failure.verdict.wrong[0], self.subject.baseline
        start = f"On {failure.program.trial.describe(failure.point.when)}, the {row.name}"
        if math.isinf(row.error):
            return f"{start} holds NaN or infinity, where {baseline} is finite."
        text = f"{start} differs from {baseline} by {row.error:.3g}"
        text += " on some of the devices that share it" if row.copies_differ else ""
        largest = "change" if row.is_change else "value"
        text += f", where {row.allowed:.3g} is allowed and its largest {largest} is {row.size:.3g}."
        if failure.verdict.only_less_exact:
            text += " In higher precision they agree, so the mesh rounds far more than one device."
        return text


def _quiet() -> contextlib.AbstractContextManager[Any]:
    return warnings.catch_warnings(action="ignore", category=ShardingWarning)


@contextlib.contextmanager
def _naming(trial: Trial) -> Iterator[None]:
    try:
        yield
    except Mismatch:
        raise
    except Exception as error:
        error.add_note(f"This happened on {trial.describe()}.")
        raise
