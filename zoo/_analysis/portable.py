"""Reporting on a step whose fused kernel cannot be compiled here."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._analysis.report import StepReport
from zoo._kernels import BY_PLATFORM, FUSED, standing_in_for_cudnn, without_fused_kernels
from zoo._sharding import parts_of
from zoo.nn import AbstractAttention


def report_or_portable(
    make_report: Callable[[], StepReport], model: PyTree, mesh: Mesh
) -> StepReport:
    """`make_report()`; if a fused kernel is refused, the report without it, which says so."""
    asked = {layer.implementation for layer in parts_of(model, AbstractAttention).values()}
    if None in asked:
        asked.add(BY_PLATFORM.get(mesh.devices.flat[0].platform))
    device = mesh.devices.flat[0]
    is_absent = device.platform == "gpu" and device not in jax.devices()
    try:
        with standing_in_for_cudnn() if is_absent else contextlib.nullcontext():
            return make_report()
    except Exception as error:  # each stage of a compiler has its own kinds
        if not (fused := [name for name in FUSED if name in asked]):
            raise
        reason = str(error).strip().partition("\n")[0][:300]
    with without_fused_kernels():
        report = make_report()
    refusal = f"The {fused[0]} kernel was refused, so this report is of the portable form: {reason}"
    return dataclasses.replace(report, advice=[refusal, *report.advice])
