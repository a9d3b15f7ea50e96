"""Choosing a mesh."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import PyTree

from zoo._analysis.advice import as_far_as_known, memory_advice
from zoo._analysis.chips import chip_of, host_of
from zoo._analysis.estimate import Estimator, Sizes
from zoo._analysis.explanation import (
    abstract_state,
    annotated,
    explain_step,
    inferred_splits,
    remat_of,
    with_model,
)
from zoo._analysis.report import Plan, StepReport
from zoo._base import UsageError, check_count
from zoo._sharding import (
    BATCH_AXES,
    checked_batch,
    count_of,
    describe,
    factorings,
    format_bytes,
    layout,
    lengths_of,
    mesh_from,
    parts_of,
    sizes_of,
    usable_axes,
)
from zoo._train import Trainer
from zoo.nn import Stack, with_remat

_CLOSE = 1.03  # a mesh within this of the best is listed
_ESTIMATE_ERROR = 1.5  # how far the estimate may overrate one kind of mesh against another


def valid_meshes(model: PyTree, count: int) -> list[dict[str, int]]:
    """Of all the devices, with every axis splitting something."""
    found = []
    for sizes in factorings(count, usable_axes(model)):
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        used = {axis for p in layout(model, sizes) for group in p.groups for axis in group}
        if sizes.keys() <= used | {"data", "context"}:
            found.append(sizes)
    return found


def plan(
    trainer: Trainer,
    model: PyTree,
    batch: PyTree,
    devices: Sequence[Any] | None = None,
    memory_limit: int | None = None,
    *,
    model_state: PyTree = None,
    top: int | None = None,
    infer: bool = False,
    accumulate: bool = True,
) -> list[StepReport]:
    """Reports on the best meshes for a training step, fastest first.

    Every valid mesh gets a rough estimate. The best are compiled; where memory needs it, with a
    split optimizer, more accumulation or remat. If none fits, the error says what is too big.

    Args:
        trainer: gives the loss and the optimizer. Its own mesh is not used.
        model: real, or shapes from `eqx.filter_eval_shape`; or a `TrainState`.
        batch: one batch, real or as shapes.
        model_state: the model's `eqx.nn.State`, if it has one.
        memory_limit: in bytes per device; by default the device's own.
        devices: by default, all there are.
        top: the most meshes to list. By default four, and any other within 3% of the best.
        infer: whether a model with no `tensor` splits gets those of `zoo.infer_splits`.
        accumulate: whether it may add accumulation, which not every loss allows.
    """
    count = 4 if top is None else top
    check_count("top", count)
    pool = list(mesh_from({"data": -1}, devices).devices.flat) if devices is None else list(devices)
    step, chip, batch = trainer._step, chip_of(pool), checked_batch(batch)
    state, limit = abstract_state(step, model, model_state), memory_limit or chip.memory or math.inf
    inferred = inferred_splits(step, state, batch, 2, infer)
    if infer:
        step, state = annotated(step, state, inferred)
    per_host = sum(host_of(device) == host_of(pool[0]) for device in pool)
    estimator, meshes = (
        Estimator(step, state, batch, chip, per_host),
        valid_meshes(state.model, len(pool)),
    )
    held = {describe(sizes): estimator.state_bytes(sizes, True) for sizes in meshes}
    if (least := min(held.values())) > limit:
        raise UsageError(
            f"Nothing fits: even on {min(held, key=held.__getitem__)}, weights and optimizer state "
            f"take {format_bytes(least)} per device, of {format_bytes(limit)}.\nUse at least "
            f"{math.ceil(len(pool) * least / limit)} devices, LoRA, or an optimizer with less "
            "state, such as Adafactor."
        )
    queue = sorted((s for s in meshes if held[describe(s)] <= limit), key=estimator.seconds)

    def compile_for(sizes: dict[str, int]) -> StepReport:
        rows = estimator.examples // count_of(BATCH_AXES, sizes)
        saved_by_split = estimator.state_bytes(sizes) - held[describe(sizes)]
        on_mesh = dataclasses.replace(step, mesh=mesh_from(sizes, pool))
        if estimator.state_bytes(sizes) > limit:
            on_mesh = dataclasses.replace(on_mesh, split_optimizer=True)
        trying, remats = (on_mesh, on_mesh.laid_out(state)), _leaner_remats(state.model, pool[0])
        while not (report := explain_step(*trying, batch, trainer._donate, memory_limit)).fits:
            now, excess = trying[0], report.bytes_per_device - limit
            more = _more_accumulation(report, rows, batch) if accumulate else None
            # The cheapest first. The split waits unless it is enough, or is needed anyway.
            if (
                saved_by_split
                and not now.split_optimizer
                and (saved_by_split >= excess or not more)
            ):
                now = dataclasses.replace(now, split_optimizer=True)
                trying = now, now.laid_out(trying[1])
            elif more is not None:
                trying = dataclasses.replace(now, accumulation_steps=more), trying[1]
            elif remats and excess < report.memory.temporaries:
                trying = with_model(*trying, with_remat(state.model, remats.pop(0)))
            else:
                break
        return dataclasses.replace(
            report,
            inferred=inferred,
            inferred_applied=infer and bool(inferred),
            remat_added=report.remat != remat_of(state.model),
        )

    fitting: list[StepReport] = []
    failed: list[StepReport] = []
    while queue and len(fitting) < count and len(failed) < count + 2:
        report = compile_for(queue.pop(0))
        (fitting if report.fits else failed).append(report)
        if len(failed) == count and not fitting:  # speed has had its turn; now the lightest
            queue.sort(key=lambda sizes: held[describe(sizes)])
    if not fitting:
        best = min(failed, key=lambda report: report.bytes_per_device)
        raise UsageError(
            f"Nothing fits: the smallest layout tried, {describe(best.mesh)} with "
            f"{best.accumulation_steps} microbatch(es), needs "
            f"{format_bytes(best.bytes_per_device)} per device, of {format_bytes(limit)}.\n"
            + memory_advice(best)
        )
    further = map(compile_for, _contenders(queue, fitting, estimator.seconds)[:count])
    ranked = sorted(fitting + [r for r in further if r.fits], key=lambda report: report.seconds)
    close = sum(report.seconds <= _CLOSE * ranked[0].seconds for report in ranked)
    return Plan(map(as_far_as_known, ranked[: top or max(count, close)]))


def _leaner_remats(model: PyTree, device: Any) -> list[Any]:
    """Those that keep less than the model's own does, the fastest first."""
    choices = [False, "products", True, *([] if device.platform == "cpu" else ["offload"])]
    if not parts_of(model, Stack) or (own := remat_of(model)) not in choices:
        return []
    return choices[choices.index(own) + 1 :]


def _contenders(
    queue: list[dict[str, int]], compiled: list[StepReport], estimate: Callable[[Sizes], float]
) -> list[dict[str, int]]:
    """The meshes that could be close to the best, those of an untried kind first.

    The estimate errs alike for meshes that split weights and sequences alike. So the best few are
    often just ways to share the batch between data and fsdp, and say little of the others.
    """

    def kind(sizes: Sizes) -> frozenset[tuple[str, int]]:
        return frozenset((axis, n) for axis, n in sizes.items() if axis not in ("data", "fsdp"))

    best, tried = min(r.seconds for r in compiled), {kind(sizes_of(r.mesh)) for r in compiled}
    optimism = min(r.seconds / estimate(sizes_of(r.mesh)) for r in compiled)
    untried, alike = [], []
    for sizes in sorted(queue, key=estimate):
        seconds = optimism * min(estimate(sizes), estimate(_with_fsdp_as_tensor(sizes)))
        if kind(sizes) not in tried and seconds <= _ESTIMATE_ERROR * _CLOSE * best:
            untried.append(sizes)
            tried.add(kind(sizes))
        elif seconds <= _CLOSE * best:
            alike.append(sizes)
    return untried + alike


def _with_fsdp_as_tensor(sizes: Sizes) -> Sizes:
    """The compiler may gather a small batch and leave the weights split, as `tensor` does."""
    others = {axis: size for axis, size in sizes.items() if axis != "fsdp"}
    return others | {"tensor": count_of(("fsdp", "tensor"), sizes)} if "fsdp" in sizes else sizes


def _more_accumulation(report: StepReport, rows: int, batch: PyTree) -> int | None:
    """Enough to fit, if the temporaries shrank in proportion; at most one example a device."""
    if len(lengths := lengths_of(batch)) > 1:  # every field is cut, and must divide
        rows = math.gcd(rows, *lengths)
    memory, now = report.memory, report.accumulation_steps
    room = max((memory.limit or 0) - (report.bytes_per_device - memory.temporaries), 1)
    wanted = max(now * memory.temporaries / room, 2 * now)
    divisors = [n for n in range(now + 1, rows + 1) if rows % n == 0]
    return next((n for n in divisors if n >= wanted), rows if divisors else None)
