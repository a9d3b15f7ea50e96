"""Running a program one operation at a time, to keep its values and what each was made from.

The program has had its calls inlined. Only a `shard_map` runs on the mesh, and gives every value of
every device. All else runs on one device, since its result does not depend on where it lies.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh, PartitionSpec

from zoo._sharding import is_key, sizes_of
from zoo.testing._locating.taps import Tap, tap_of, turn_of_loop
from zoo.testing._rewriting import bind, equations_in, opened, parts_of_scan, shard_map_like
from zoo.testing._source import is_the_users
from zoo.testing._values import on_host

_LONGEST_LOOP = 16  # that is opened although no module runs in it
_ONLY_PLACE = ("sharding_constraint", "device_put", "reshard")


@dataclasses.dataclass(eq=False)
class Value:
    """One result of one operation, or an argument or a constant.

    Attributes:
        names: its stack of names, with the turns of the loops that it is in.
        home: those of the `shard_map` that it is in, or else its own.
        array: None unless it was kept. In a `shard_map`, it has a leading dimension for each of
            `axes`.
        copies: for the result of a `shard_map`: its devices' values, with those that must be equal
            along the first dimension.
    """

    order: int = -1
    equation: core.JaxprEqn | None = None
    operands: Sequence["Value"] = ()
    names: str = ""
    home: str = ""
    axes: tuple[str, ...] = ()
    array: Any = None
    copies: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.follows_backward: bool = self.is_backward or any(
            x.follows_backward for x in self.operands
        )

    @property
    def operation(self) -> str:
        return self.equation.primitive.name if self.equation else ""

    @property
    def tap(self) -> Tap | None:
        return tap_of(self.equation) if self.equation else None

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.names and "rematted_computation" not in self.names


class Held(NamedTuple):
    value: Value
    array: Any


class Opened(NamedTuple):
    """A compiled `shard_map` that also gives its inner values, and the pattern of those."""

    function: Any
    inputs: list[Value]
    inner: list[Value]
    outputs: list[Value]


class Recording:
    """`keeps` says which values' arrays to hold on to. Results and taps always are."""

    def __init__(self, mesh: Mesh, keeps: Callable[[Value], bool], opened: dict[Any, Opened]):
        self.mesh, self.keeps = mesh, keeps
        self.values: list[Value] = []
        self._opened = opened  # is shared by the recordings of one program
        self._is_on_device = False

    def of(self, jaxpr: Any, arrays: Sequence[Any]) -> list[Value]:
        with jax.set_mesh(None):
            results = self._run(jaxpr, [Held(Value(), x) for x in arrays], "")
        for value, array in results:
            value.array = array
        return [value for value, _ in results]

    def _run(self, jaxpr: Any, operands: Sequence[Held], names: str) -> list[Held]:
        program = opened(jaxpr)
        constants = [Held(Value(), x) for x in getattr(jaxpr, "consts", ())]
        known = dict(
            zip([*program.constvars, *program.invars], [*constants, *operands], strict=True)
        )
        last_use: dict[int, Any] = {id(x): each for each in program.eqns for x in each.invars}
        last_use |= dict.fromkeys(map(id, program.outvars))

        def read(atom: Any) -> Held:
            if isinstance(atom, core.Literal):
                return Held(Value(), np.asarray(atom.val, cast(Any, atom.aval).dtype))
            return known[atom]

        for equation in program.eqns:
            here = f"{names}/{equation.source_info.name_stack}"
            results = self._results(equation, list(map(read, equation.invars)), here)
            known.update(zip(equation.outvars, results, strict=True))
            for atom in equation.invars:
                if last_use[id(atom)] is equation and not isinstance(atom, core.Literal):
                    known.pop(atom, None)
        return list(map(read, program.outvars))

    def _results(self, equation: core.JaxprEqn, operands: list[Held], names: str) -> list[Held]:
        name, arrays = equation.primitive.name, [x.array for x in operands]
        if name in _ONLY_PLACE:
            return operands
        if name == "scan" and self._opens_scan(equation):
            return self._scan(equation, operands, names)
        if name == "cond" and not self._is_on_device:
            return self._run(equation.params["branches"][int(arrays[0])], operands[1:], names)
        if name == "while" and self._opens_while(equation):
            return self._while(equation, operands, names)
        if self._is_on_device:
            with equation.ctx.manager:
                results = bind(equation, arrays)
        elif name == "shard_map":
            return self._shard_map(equation, operands, names)
        elif name in ("scan", "while"):
            with jax.set_mesh(self.mesh):
                results = on_host(bind(equation, on_host(arrays)))
        else:
            placed = [k for k, x in equation.params.items() if isinstance(x, jax.sharding.Sharding)]
            results = (
                arrays if tap_of(equation) else bind(equation, arrays, **dict.fromkeys(placed))
            )
        return [self._add(equation, operands, names, x) for x in results]

    def _add(
        self, equation: core.JaxprEqn, operands: Sequence[Held], names: str, array: Any
    ) -> Held:
        value = Value(len(self.values), equation, [x.value for x in operands], names, names)
        if value.tap or self.keeps(value):
            value.array = array
        self.values.append(value)
        return Held(value, array)

    def _opens_scan(self, equation: core.JaxprEqn) -> bool:
        if equation.params["length"] <= _LONGEST_LOOP:
            return equation.params["length"] > 0
        return not self._is_on_device and _has_modules(equation)

    def _opens_while(self, equation: core.JaxprEqn) -> bool:
        """Not one in which each example stops in its own time."""
        is_shared = equation.params["cond_jaxpr"].out_avals[0].shape == ()
        return is_shared and not self._is_on_device and _has_modules(equation)

    def _scan(self, equation: core.JaxprEqn, operands: list[Held], names: str) -> list[Held]:
        constants, carry, sliced = parts_of_scan(equation, operands)
        rows: list[Any] = [None] * equation.params["length"]
        for turn in range(len(rows))[:: -1 if equation.params["reverse"] else 1]:
            slices = [
                Held(Value(), jax.lax.dynamic_index_in_dim(x.array, np.int32(turn), keepdims=False))
                for x in sliced
            ]
            inputs = [*constants, *carry, *slices]
            results = self._run(equation.params["jaxpr"], inputs, names + turn_of_loop(turn))
            carry, rows[turn] = results[: len(carry)], results[len(carry) :]
        stacked = [
            self._add(equation, parts, names, jnp.stack([x.array for x in parts]))
            for parts in zip(*rows, strict=True)
        ]
        return carry + stacked

    def _while(self, equation: core.JaxprEqn, operands: list[Held], names: str) -> list[Held]:
        params = equation.params
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[last:]
        for turn in itertools.count():
            if not self._run(params["cond_jaxpr"], [*operands[:first], *carry], names)[0].array:
                break
            inputs = [*operands[first:last], *carry]
            carry = self._run(params["body_jaxpr"], inputs, names + turn_of_loop(turn))
        return carry

    def _shard_map(self, equation: core.JaxprEqn, operands: list[Held], names: str) -> list[Held]:
        sizes = {
            a: n
            for a, n in sizes_of(self.mesh).items()
            if a in equation.params["newly_manual_axes"]
        }
        if id(equation) not in self._opened:
            self._opened[id(equation)] = self._open(equation)
        function, inputs, inner, outputs = self._opened[id(equation)]
        with jax.set_mesh(self.mesh):
            results, each = function(*on_host([x.array for x in operands]))
            results = on_host(results)

        def by_device(index: int) -> np.ndarray:
            return np.asarray(each[index]).reshape((*sizes.values(), *each[index].shape[1:]))

        # The pattern is made anew for each call, since a loop repeats it.
        made = {id(pattern): x.value for pattern, x in zip(inputs, operands, strict=True)}
        for index, pattern in enumerate(inner):
            sources = [made.get(id(x), x) for x in pattern.operands]
            value = Value(
                len(self.values),
                pattern.equation,
                sources,
                names + pattern.names,
                names,
                tuple(sizes),
            )
            value.array = by_device(index) if self.keeps(value) else None
            self.values.append(made.setdefault(id(pattern), value))
        held = []
        for index, (x, spec) in enumerate(zip(results, equation.params["out_specs"], strict=True)):
            source = made.get(id(outputs[index]), outputs[index])
            held.append(self._add(equation, [Held(source, None)], names, x))
            shared = [i for i, axis in enumerate(sizes) if axis not in jax.tree.leaves(tuple(spec))]
            if shared:
                copies = np.moveaxis(by_device(len(inner) + index), shared, range(len(shared)))
                held[-1].value.copies = copies.reshape(-1, *copies.shape[len(shared) :])
        return held

    def _open(self, equation: core.JaxprEqn) -> Opened:
        """zoo's own stay shut: their values are those of another algorithm."""
        inputs = [Value() for _ in equation.invars]
        inner: list[Value] = []
        outputs: list[Value] = []

        def body(*parts: Any) -> tuple[list[Any], list[Any]]:
            recording = Recording(self.mesh, lambda value: True, {})
            recording._is_on_device = True
            results = recording._run(equation.params["jaxpr"], list(map(Held, inputs, parts)), "")
            inner[:] = recording.values if is_the_users(equation) else []
            outputs[:] = [x.value if inner else Value() for x in results]
            arrays = [x.array for x in inner] + [x.array for x in results]
            each = [jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for x in arrays]
            return [x.array for x in results], [x[None] for x in each]

        axes = tuple(a for a in self.mesh.axis_names if a in equation.params["newly_manual_axes"])
        out_specs = list(equation.params["out_specs"]), PartitionSpec(axes)
        return Opened(jax.jit(shard_map_like(equation, body, out_specs)), inputs, inner, outputs)


def _has_modules(equation: core.JaxprEqn) -> bool:
    """Or anything else that must be seen from inside."""
    programs = core.jaxprs_in_params(equation.params)
    inner = (x for program in programs for x in equations_in(program))
    return any(tap_of(x) or x.primitive.name == "shard_map" for x in inner)
