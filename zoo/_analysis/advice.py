"""Where a layout wastes communication or work."""

import dataclasses
import math
from collections.abc import Iterator

from jaxtyping import PyTree

from zoo._analysis.chips import FIGURES, FIGURES_ARE, chip_of
from zoo._analysis.collectives import Collective
from zoo._analysis.report import StepReport
from zoo._base import first_few
from zoo._kernels import BLOCKWISE, LONGEST_DENSE
from zoo._sharding import format_bytes, idle_axes, parts_of, sizes_of
from zoo.nn import Block


def memory_advice(report: StepReport) -> str:
    memory = report.memory
    if memory.temporaries > memory.weights + memory.optimizer:
        return (
            f"Temporaries take {format_bytes(memory.temporaries)}. Use rematerialisation, "
            "compute_dtype=bfloat16, more accumulation_steps, or a smaller batch."
        )
    return (
        f"Weights and optimizer state take {format_bytes(memory.weights + memory.optimizer)}. Use "
        "split_optimizer, more devices on fsdp or tensor, LoRA,"
        " or an optimizer with less state, such as Adafactor."
    )


def as_far_as_known(report: StepReport) -> StepReport:
    """Without times, unless zoo has the device's figures."""
    devices = list(report.mesh.devices.flat)
    if chip_of(devices).is_known:
        return report
    asking = f"zoo knows nothing of a {devices[0].device_kind}. "
    asking += f"For times, set {FIGURES} to {FIGURES_ARE}."
    times = dict.fromkeys(("compute_seconds", "communication_seconds"), math.nan)
    return dataclasses.replace(report, advice=[asking, *report.advice], **times)  # type: ignore[arg-type]


def with_advice(report: StepReport, model: PyTree) -> StepReport:
    sequence_parallel = any(block.sequence_parallel for block in parts_of(model, Block).values())
    advice = [*idle_axes(model, sizes_of(report.mesh)), *advise(report, sequence_parallel)]
    return dataclasses.replace(report, advice=advice)


def advise(report: StepReport, sequence_parallel: bool) -> Iterator[str]:
    if not report.fits:
        yield memory_advice(report)
    unfused = [layer for layer, kernel in report.kernels.items() if kernel == BLOCKWISE]
    is_wide = report.compute_dtype in (None, "float32")
    if unfused and is_wide and report.mesh.devices.flat[0].platform == "gpu":
        yield (
            f"Attention over more than {LONGEST_DENSE:,} tokens is not fused, at "
            f"{first_few(unfused, 3)}. cuDNN needs half precision, as with compute_dtype=bfloat16."
        )
    on_tensor = [c for c in report.collectives if c.axes == ("tensor",)]
    regrouped = [c for c in on_tensor if c.kind in ("all-gather", "all-to-all")]
    biases = {w.path for w in report.weights if w.is_bias and not any(w.axes)}
    if moved := [path for c in regrouped for path in c.weights if path not in biases]:
        named = first_few(moved, 3)
        yield f"The split of {named} is undone in each step. Split it as its input is."
    bias_bytes = {w.bytes_per_device for w in report.weights if w.path in biases}

    def is_for_the_update(c: Collective) -> bool:
        has_a_gradients_size = c.phase == "backward" and c.bytes // max(c.count, 1) in bias_bytes
        return c.phase == "update" or has_a_gradients_size or not biases.isdisjoint(c.weights)

    least = 0.05 * sum(c.bytes for c in on_tensor)
    between = [
        c.layer for c in regrouped if not c.weights and not is_for_the_update(c) and c.bytes > least
    ]
    if between and not sequence_parallel:
        yield (
            f"Activations are regrouped over tensor at {first_few(between, 3)}. "
            "A COLUMN layer followed by a ROW layer needs only one all-reduce."
        )
    gathering = [c.layer for c in regrouped if is_for_the_update(c)]
    if gathering and biases:
        yield (
            f"The update gathers over tensor at {first_few(gathering, 3)}. If that is a "
            "replicated bias on a COLUMN layer, split the bias too: with split_bias=True, or the "
            'annotation Split("tensor").'
        )
    if report.flops and (repeated := report.device_flops * report.mesh.size / report.flops) > 1.5:
        whole = [w.path for w in report.weights if w.undivided]
        cause = (
            f"The mesh does not divide {first_few(whole, 3)}."
            if whole
            else "Look for large weights left whole, a batch that does not divide, or a pipeline "
            "with too few examples."
        )
        yield f"The devices do {repeated:.1f} times the model's arithmetic. {cause}"
    if report.communication_seconds > report.compute_seconds:
        by_axis = {
            axis: sum(c.bytes for c in report.collectives if axis in c.axes)
            for axis in sizes_of(report.mesh)
        }
        worst = max(by_axis, key=by_axis.__getitem__)
        remedy = "Give that axis fewer devices"
        if worst in ("data", "fsdp"):
            remedy = "That follows the weights' size: use a larger batch, or move devices to tensor"
        yield f"Communication outlasts computing, mostly over {worst}. {remedy}; zoo.plan compares."
