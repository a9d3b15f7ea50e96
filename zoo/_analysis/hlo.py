"""Reading the text of a compiled program."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator

from zoo._kernels import share_in

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,<=]*)\]")
_CALLS = re.compile(
    r"\b(?:calls|body|condition|\w+_computation)=%?([\w.\-]+)|_computations=\{(.*?)\}"
)
# What these return is their first operand, or a part of it, in some other form.
_PASSING = {"copy", "bitcast", "convert", "reshape", "transpose", "slice", "dynamic-slice", "pad"}
_PASSING |= {"all-gather", "opt-barrier", "collective-permute", "all-to-all", "reduce-precision"}


_MOVING = re.compile(r'^[\w\-]+-(start|done)\b|target="ConcatBitcast"')


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str
    type: str
    opcode: str
    arguments: str
    attributes: str
    computation: "Computation"

    @functools.cached_property
    def operands(self) -> list["Instruction"]:
        names = re.findall(r"[\w.\-]+", re.sub(r"/\*.*?\*/", "", self.arguments))
        known = self.computation.instructions
        return [known[name] for name in names if name in known and self.opcode != "constant"]

    @functools.cached_property
    def arrays(self) -> list[tuple[tuple[int, ...], float]]:
        """The shape and bytes of each array in the result."""
        found = []
        for _, bits, dims in _ARRAY.findall(self.type):
            shape = tuple(map(int, re.findall(r"\d+", dims)))
            found.append((shape, math.prod(shape) * int(bits or 8) / 8))
        return found

    @property
    def bytes(self) -> float:
        return sum(size for _, size in self.arrays)

    @property
    def source(self) -> str:
        """The JAX scopes and primitive that it came from."""
        return self.find(r'op_name="(.*?)"') or ""

    @property
    def callers(self) -> Iterator["Instruction"]:
        instruction = self
        while (caller := instruction.computation.caller) is not None:
            yield (instruction := caller)

    @property
    def share(self) -> float:
        """Of the runs of the conditionals around it, in which it runs."""
        return math.prod(share_in(x.source) for x in self.callers if x.opcode == "conditional")

    def find(self, pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, self.attributes)) else None

    @property
    def called(self) -> list[str]:
        if self.opcode == "call":
            return [self.find(r"to_apply=%?([\w.\-]+)") or ""]
        if self.opcode.endswith(("-done", "-update")):  # these repeat what their start calls
            return []
        found = _CALLS.findall(self.attributes)
        return [name for one, many in found for name in re.findall(r"[\w.\-]+", one or many)]


@dataclasses.dataclass(eq=False)
class Computation:
    name: str
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: Instruction | None = None
    caller: Instruction | None = None


class Module:
    """`unread` collects everything in the text that was not understood."""

    def __init__(self, text: str):
        self.computations: dict[str, Computation] = {}
        self.unread: list[str] = []
        current = None
        for line in text.splitlines():
            if current is None:
                if header := _HEADER.match(line):
                    current = self.computations[header[2]] = Computation(header[2])
                    if header[1]:
                        self.entry = current
            elif line.startswith("}") and len(line.split(",")[0]) == 1:
                current = None
            elif match := _INSTRUCTION.match(line):
                depth, rest = 1, match[5]
                for bracket in re.finditer(r"[()]", rest):
                    if not (depth := depth + (1 if bracket[0] == "(" else -1)):
                        break
                parts = match[2], match[3], match[4], rest[: bracket.start()], rest[bracket.end() :]
                current.instructions[match[2]] = instruction = Instruction(*parts, current)
                current.root = instruction if match[1] else current.root
            elif re.search(r"replica_groups=|source_target_pairs=|channel_id=", line):
                self.unread.append(f"An instruction that could not be parsed: {line.strip()[:200]}")
        self.executed = list(self._executed(self.entry, 1))

    def _executed(self, computation: Computation, runs: int) -> Iterator[tuple[Instruction, int]]:
        """Each instruction with how often it runs. Every branch of a conditional counts."""
        for instruction in computation.instructions.values():
            yield instruction, runs
            called = [self.computations[name] for name in instruction.called]
            for inner in called:
                inner.caller = instruction
            trips = self.trips(instruction) if instruction.opcode == "while" else 1
            for inner in called:
                yield from self._executed(inner, runs * (1 if trips is None else trips))

    def trips(self, loop: Instruction) -> int | None:
        """The CPU compiler states it. The TPU's leaves a counter compared with a constant."""
        if known := loop.find(r'"known_trip_count":\{"n":"?(\d+)'):
            return int(known)
        test, body = (
            self.computations[loop.find(rf"\b{role}=%?([\w.\-]+)") or ""].root
            for role in ("condition", "body")
        )
        if test is None or body is None or test.find(r"direction=(\w+)") != "LT":
            return None
        counter, slot = test.operands[0], test.operands[0].find(r"index=(\d+)")
        if slot is None or (increment := self.origin(body, (int(slot),))).opcode != "add":
            return None
        values = [self.origin(x) for x in (counter, test.operands[1], increment.operands[1])]
        if not all(x.opcode == "constant" and x.arguments.isdecimal() for x in values):
            return None
        return len(range(*(int(x.arguments) for x in values)))

    def origin(self, instruction: Instruction, slots: tuple[int, ...] = ()) -> Instruction:
        """Follows a value back through copies, casts, slices, tuples, and into a loop's start."""
        while True:
            opcode, operands = instruction.opcode, instruction.operands
            caller = instruction.computation.caller
            if opcode == "get-tuple-element":
                following, slots = operands[0], (int(instruction.find(r"index=(\d+)") or 0), *slots)
            elif opcode == "tuple" and slots:
                following, slots = operands[slots[0]], slots[1:]
            elif opcode == "parameter" and caller and caller.opcode != "conditional":
                following = caller.operands[int(instruction.arguments)]
            elif opcode in ("fusion", "call") and instruction.called[0] in self.computations:
                inner = self.computations[instruction.called[0]]
                inner.caller, following = instruction, inner.root or instruction
            elif operands and (
                opcode in _PASSING or _MOVING.search(opcode + instruction.attributes)
            ):
                following = operands[0]
            else:
                return instruction
            instruction = following
