"""Compiling a traced step, and reading a report from the result."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from zoo._analysis.chips import chip_of, host_of
from zoo._analysis.collectives import collectives_in
from zoo._analysis.flops import Product, products
from zoo._analysis.hlo import Module
from zoo._analysis.report import Memory, StepReport, Weight
from zoo._analysis.scopes import scopes_in
from zoo._analysis.work import kernels
from zoo._base import UsageError
from zoo._kernels import kernel_in
from zoo._sharding import Placement, sizes_of


def report_on(
    traced: jax.stages.Traced,
    mesh: Mesh,
    paths: Sequence[str],
    weights: list[Placement],
    optimizer: list[Placement],
    limit: int | None,
) -> StepReport:
    """`paths` names the arrays of the step's first argument, those of weights as "model.PATH"."""
    sizes, chip = sizes_of(mesh), chip_of(list(mesh.devices.flat))
    held = bytes_held(weights, sizes), bytes_held(optimizer, sizes)
    with jax.set_mesh(mesh):
        hlo, total, temporaries = _compile(traced, sum(held))
    collectives, work, traced_products = [], [], list(products(traced.jaxpr.jaxpr))
    unread = ["Collectives and time: the compiler gives no program that does not fit."]
    if hlo:
        module = Module(hlo)
        collectives = collectives_in(
            module, mesh.shape, paths, list(map(host_of, mesh.devices.flat))
        )
        depthwise = [p.depthwise_kernel for p in traced_products if p.depthwise_kernel]
        work, unread = list(kernels(module, depthwise)), module.unread
    other = max(total - temporaries - sum(held), 0)
    return StepReport(
        mesh=mesh,
        accumulation_steps=1,
        batch_shapes=[],
        compute_dtype=None,
        weights=[_weight(placement, sizes) for placement in weights],
        memory=Memory(*held, temporaries, other, chip.memory if limit is None else limit),
        collectives=collectives,
        flops=sum(product.flops for product in traced_products),
        device_flops=sum(k.flops * k.runs for k in work),
        compute_seconds=sum(chip.computing(k.flops, k.bytes, k.itemsize) * k.runs for k in work),
        communication_seconds=sum(
            chip.communicating(c.kind, c.bytes, c.devices, c.count, c.hosts) for c in collectives
        ),
        advice=[],
        unread=unread,
        hlo=hlo,
        kernels=_kernels_by_layer(traced_products),
    )


def _kernels_by_layer(found: list[Product]) -> dict[str, str]:
    names: dict[str, dict[str, None]] = {}
    for product in found:
        if kernel := kernel_in(product.scopes):
            layer = ", ".join(scopes_in(product.scopes)) or "the model"
            names.setdefault(layer, {})[kernel] = None
    return {layer: "; ".join(kernels) for layer, kernels in names.items()}


def bytes_held(placements: list[Placement], sizes: Mapping[str, int]) -> int:
    return sum(math.prod(p.shard_shape(sizes)) * p.leaf.value.dtype.itemsize for p in placements)


def _compile(traced: jax.stages.Traced, state_bytes: int) -> tuple[str, int, int]:
    """The program, the bytes it needs on a device, and the temporaries among them."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")
            compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if not (used := re.search(r"(?:Used |temporaries \(|size=)([\d.]+)([KMGT]?)", str(error))):
            raise UsageError(f"The step does not fit: {str(error).splitlines()[0]}") from error
        needed = int(float(used[1]) * 1024 ** " KMGT".index(used[2] or " "))
        total = max(needed, state_bytes) if used[0].startswith("Used") else needed + state_bytes
        return "", total, total - state_bytes
    found: Any = compiled.memory_analysis()
    # Not peak_memory_in_bytes, which leaves the temporaries out on a CPU.
    total = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return compiled.as_text() or "", total + found.temp_size_in_bytes, found.temp_size_in_bytes


def _weight(placement: Placement, sizes: Mapping[str, int]) -> Weight:
    leaf, reasons = placement.leaf, list(placement.problems)
    if not reasons and not any(placement.groups):
        named = [axis for group in leaf.split.groups for axis in group]
        reasons = [f"the mesh has no {' or '.join(named)}" if named else "it is REPLICATED"]
        if "fsdp" in sizes:
            reasons.append("too small for fsdp")
    groups, reason = tuple(placement.groups), "; ".join(reasons) or None
    shard_shape, size = placement.shard_shape(sizes), bytes_held([placement], sizes)
    undivided = bool(placement.problems)
    return Weight(
        leaf.path,
        leaf.shape,
        leaf.split,
        groups,
        shard_shape,
        size,
        reason,
        undivided,
        leaf.is_bias,
    )
