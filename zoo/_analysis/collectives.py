"""The collectives of a compiled program."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from zoo._analysis.groups import axes_of, device_groups
from zoo._analysis.hlo import Instruction, Module
from zoo._analysis.scopes import scopes_in

_KINDS = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}
_KINDS |= {"collective-broadcast", "ragged-all-to-all"}


@dataclasses.dataclass(frozen=True)
class Collective:
    """One communication instruction.

    Attributes:
        bytes: per device and step: the array's size, times `count`. The size is that after an
            all-gather, and before any other kind.
        count: how often it runs in a step.
        devices: how many take part in each group.
        layer: the layers that caused it, or "loss" or "optimizer".
        phase: "forward", "backward" or "update".
        weights: the weights that it moves, where it moves weights and not results.
        hosts: how many each group spans.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    count: int
    devices: int
    layer: str
    phase: str
    weights: tuple[str, ...]
    hosts: int = 1


def collectives_in(
    module: Module, shape: Mapping[str, int], paths: Sequence[str], hosts: Sequence[Any] = ()
) -> list[Collective]:
    """`paths` names the program's state arrays, and `hosts` each device's.

    What cannot be read goes to `module.unread`.
    """
    found, total = [], math.prod(shape.values())
    for instruction, runs in module.executed:
        kind, attributes = instruction.opcode.removesuffix("-start"), instruction.attributes
        talks = re.search(r"\b(replica_groups|source_target_pairs|channel_id)=", attributes)
        if (kind not in _KINDS and not talks) or kind.endswith(("-done", "-update")):
            continue
        if _repeats_its_start(instruction) or (kind not in _KINDS and instruction.called):
            continue
        if kind == "all-reduce" and instruction.computation.name.startswith("all-reduce-scatter"):
            kind = "reduce-scatter"  # how the TPU compiler fuses one
        if not instruction.share:  # it runs only when something unusual happens
            continue
        groups = device_groups(attributes, total)
        if groups is None or kind not in _KINDS:
            module.unread.append(f"A form of communication: {kind}{attributes[:200]}")
        _note_unknown_counts(module, instruction)
        devices = max(map(len, groups)) if groups else total
        size = sum(x.bytes for x in instruction.operands) * (devices if kind == "all-gather" else 1)
        axes = ("?",) if groups is None else axes_of(groups, shape)
        if axes and runs:
            spanned = max(len({hosts[i] for i in x}) for x in groups) if hosts and groups else 1
            cause = _cause(module, instruction, paths)
            found.append(Collective(kind, axes, int(size) * runs, runs, devices, *cause, spanned))
    return found


def _repeats_its_start(instruction: Instruction) -> bool:
    """A TPU's asynchronous collective is repeated in each fusion that it overlaps with."""
    beside = instruction.computation.instructions.values()
    starts = any("AsyncCollectiveStart" in other.attributes for other in beside)
    return "chain_id=" in instruction.attributes and not starts


def _note_unknown_counts(module: Module, instruction: Instruction) -> None:
    while (caller := instruction.computation.caller) is not None:
        if caller.opcode == "conditional" or (
            caller.opcode == "while" and module.trips(caller) is None
        ):
            note = f"How often {caller.source or caller.name} communicates: it is counted once."
            if note not in module.unread:
                module.unread.append(note)
        instruction = caller


def _cause(
    module: Module, instruction: Instruction, paths: Sequence[str]
) -> tuple[str, str, tuple[str, ...]]:
    origins = [module.origin(operand) for operand in instruction.operands]
    arguments = (
        re.fullmatch(r"arrays\[(\d+)\]", x.source) for x in origins if x.opcode == "parameter"
    )
    moved = [paths[int(match[1])] for match in arguments if match]
    weights = tuple(path.removeprefix("model.") for path in moved if path.startswith("model."))
    sources, outer = [instruction.source, *(x.source for x in origins)], instruction
    while not any(sources) and (caller := outer.computation.caller) is not None:
        sources, outer = [caller.source], caller
    source = sources[0] or " ".join(sources)
    phase = (
        "backward" if "transpose(" in source else "update" if "zoo_update" in source else "forward"
    )
    layers = [path.rpartition(".")[0] or path for path in weights] or scopes_in(" ".join(sources))
    if not layers and phase != "forward":  # a gradient, named after what computed it
        layers = _nearest_scopes(origins)
    listed = ", ".join(dict.fromkeys(layers)) or ("optimizer" if phase == "update" else "loss")
    return listed, phase, weights


def _nearest_scopes(frontier: list[Instruction]) -> list[str]:
    for _ in range(4):
        frontier = [operand for x in frontier for operand in x.operands][:32]
        if found := scopes_in(" ".join(x.source for x in frontier)):
            return found
    return []
