"""Tracing a program again, with its calls inlined and perhaps in higher precision.

This works on the trace and not on the user's code, so it reaches every cast and constant there.
The gradient has been taken by then, so custom derivatives need no care.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh

from zoo._kernels import function_of
from zoo._sharding import is_key, to_host

_JAX = os.path.dirname(jax.__file__)
_OF_SCALARS = ("scatter", "reduce", "select_and")  # their inner program combines two elements
_TYPED = ("bitcast_convert_type", "ffi_call", "pure_callback", "io_callback", "pallas_call")
_SUMS = ("psum", "psum_invariant", "reduce_scatter", "pmax", "pmin")


def is_inexact(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jnp.inexact)


def opened(jaxpr: Any) -> core.Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def equations_in(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """At any depth."""
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def sums_in_half_precision(equation: core.JaxprEqn) -> bool:
    """Whether devices add up such numbers. JAX 0.10 aborts the process on that, on CPUs."""
    return equation.primitive.name in _SUMS and any(
        is_inexact(aval.dtype) and aval.dtype.itemsize < 4 for aval in _avals(equation.invars)
    )


def sums_over_one_device(equation: core.JaxprEqn) -> bool:
    """Whether it is a `shard_map` with a sum, whose own axes have size 1 while others do not.

    XLA cannot compile that.
    """
    if equation.primitive.name != "shard_map":
        return False
    mesh, axes = equation.params["mesh"], equation.params["newly_manual_axes"]
    has_a_sum = any(x.primitive.name in _SUMS for x in equations_in(equation.params["jaxpr"]))
    return (
        has_a_sum and mesh.size > 1 and all(mesh.shape[a] == 1 for a in (*axes, *mesh.manual_axes))
    )


def parts_of_scan(equation: core.JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], ...]:
    """The constants, the carry, and the operands that are sliced."""
    body = opened(equation.params["jaxpr"])

    def with_a_dimension_more(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim > b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = len(body.outvars) - with_a_dimension_more(equation.outvars, body.outvars)
    end = len(operands) - with_a_dimension_more(equation.invars, body.invars)
    return tuple(
        map(list, (operands[: end - carried], operands[end - carried : end], operands[end:]))
    )


def shard_map_like(equation: core.JaxprEqn, function: Callable[..., Any], out_specs: Any) -> Any:
    has_others = any(
        equation.params["mesh"].shape[a] > 1 for a in equation.params["newly_manual_axes"]
    )
    return jax.shard_map(
        function,
        in_specs=tuple(equation.params["in_specs"]),
        out_specs=out_specs,
        axis_names=set(equation.params["newly_manual_axes"]),
        check_vma=equation.params["check_vma"] and has_others,
    )


def bind(equation: core.JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    primitive: Any = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


@dataclasses.dataclass
class Rewriter:
    """`run` computes what a program does, with these changes.

    Attributes:
        wide: the type of every real number, or None to leave them.
        fixed_randomness: whether every random draw gives the same number.
        rounded: is filled with the constants that have been rounded already, each after its type.
        narrow: is filled with the types of the operations that take no other, as fused kernels.
    """

    wide: Any = None
    fixed_randomness: bool = False
    rounded: set[tuple[np.dtype, bytes]] = dataclasses.field(default_factory=set)
    narrow: set[np.dtype] = dataclasses.field(default_factory=set)

    def run(self, jaxpr: Any, operands: Sequence[Any], called_at: Any = None) -> list[Any]:
        """With `called_at`, a traceback, the operations take that in place of their own."""
        program = opened(jaxpr)
        constants = map(self._constant, program.constvars, getattr(jaxpr, "consts", ()))
        known = dict(
            zip([*program.constvars, *program.invars], [*constants, *operands], strict=True)
        )

        def read(atom: Any) -> Any:
            return self._constant(atom, atom.val) if isinstance(atom, core.Literal) else known[atom]

        for equation in program.eqns:
            traceback = called_at or equation.source_info.traceback
            names = source_info_util.current_name_stack() + equation.source_info.name_stack
            with source_info_util.user_context(traceback, name_stack=names), equation.ctx.manager:
                results = self._results(equation, list(map(read, equation.invars)), called_at)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, program.outvars))

    def type_for(self, dtype: Any) -> Any:
        if self.wide is None or not is_inexact(dtype):
            return dtype
        is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
        return np.promote_types(self.wide, np.complex64) if is_complex else np.dtype(self.wide)

    def _constant(self, atom: Any, value: Any) -> Any:
        """On the host, since the user may have placed it on another mesh."""
        if hasattr(value, "dtype") and is_key(value):
            with (
                jax.ensure_compile_time_eval(),
                jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
            ):
                bits = to_host(value)
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
        value = np.asarray(to_host(value), atom.aval.dtype)
        wide = value.astype(self.type_for(value.dtype))
        if wide.dtype != value.dtype and not _is_exact(wide):
            self.rounded.add((value.dtype, np.unique(np.abs(wide)).tobytes()))
        return wide

    def _results(self, equation: core.JaxprEqn, operands: list[Any], called_at: Any) -> list[Any]:
        name, inner = equation.primitive.name, _programs_in(equation)
        run = functools.partial(self.run, called_at=called_at)
        if name in _CONTROL_FLOW:
            return list(_CONTROL_FLOW[name](run, equation, operands))
        if function := function_of(equation):  # one of zoo's own primitives
            return run(jax.make_jaxpr(function)(*_as_traced(equation, operands)), operands)
        if name == "random_bits" and self.fixed_randomness:
            return [jnp.full_like(bits := bind(equation, operands)[0], _a_quarter(bits.dtype))]
        if name.startswith(_OF_SCALARS) and inner:
            return bind(equation, operands, **{key: self._of_scalars(inner[key]) for key in inner})
        if name not in _TYPED and (body := _callee(equation)) is not None:
            if (opened(body).debug_info.func_src_info or "").partition(" at ")[2].startswith(_JAX):
                # JAX caches such a trace, with the line of whoever called it first.
                called_at = called_at or equation.source_info.traceback
            return self.run(body, operands, called_at)
        if name in _TYPED or any(core.jaxprs_in_params(equation.params)):
            return self._in_its_own_types(equation, operands)
        if name in (*_SUMS, "pvary") and _is_alone():
            shapes = [aval.shape for aval in _avals(equation.outvars)]
            return list(map(jnp.reshape, operands, shapes))
        if self.wide is None and sums_in_half_precision(equation):
            sums = bind(equation, [x.astype(jnp.float32) for x in operands])
            return [total.astype(x.dtype) for total, x in zip(sums, operands, strict=True)]
        if self.wide is not None and name == "reduce_precision":
            return operands
        types = {key: x for key, x in equation.params.items() if isinstance(x, np.dtype)}
        return bind(equation, operands, **{key: self.type_for(x) for key, x in types.items()})

    def _of_scalars(self, jaxpr: Any) -> Any:
        scalars = [np.zeros((), self.type_for(aval.dtype)) for aval in _avals(opened(jaxpr).invars)]
        traced = jax.make_jaxpr(lambda *xs: self.run(jaxpr, xs))(*scalars)
        return traced.jaxpr if jaxpr is opened(jaxpr) else traced

    def _in_its_own_types(self, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        for aval in _avals(equation.invars):
            if self.type_for(aval.dtype) != aval.dtype:
                self.narrow.add(aval.dtype)
        results = bind(equation, _as_traced(equation, operands))
        return [_cast(x, self.type_for(x.dtype)) for x in results]


def _is_alone() -> bool:
    """Whether this is inside a `shard_map` whose axes all have size 1."""
    mesh = jax.sharding.get_abstract_mesh()
    return {mesh.shape[axis] for axis in mesh.manual_axes} == {1}


def _avals(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms if hasattr(atom.aval, "dtype")]


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else jax.lax.convert_element_type(x, dtype)


def _as_traced(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    return [_cast(x, aval.dtype) for x, aval in zip(operands, _avals(equation.invars), strict=True)]


def _is_exact(x: np.ndarray) -> bool:
    """Small multiples of a sixteenth are. So is what stands for an infinity, or for zero."""
    sizes = np.abs(x[(np.abs(x) < 1e9) & (np.abs(x) > 1e-20)])
    return bool(np.all((16 * sizes % 1 == 0) | (np.frexp(sizes)[0] == 0.5)))


def _a_quarter(dtype: Any) -> int:
    """As a uniform number it is 0.25, so that dropout keeps every unit."""
    return 1 << (8 * dtype.itemsize - 2)


def _programs_in(equation: core.JaxprEqn) -> dict[str, Any]:
    return {key: x for key, x in equation.params.items() if hasattr(x, "eqns")}


def _callee(equation: core.JaxprEqn) -> Any:
    """The program that the equation only calls, if it does."""

    def shapes(atoms: Sequence[Any]) -> list[Any]:
        return [aval.shape for aval in _avals(atoms)]

    for body in _programs_in(equation).values():
        ends = shapes(opened(body).invars), shapes(opened(body).outvars)
        if ends == (shapes(equation.invars), shapes(equation.outvars)):
            return body
    return None


Run = Callable[[Any, Sequence[Any]], list[Any]]


def _scan(run: Run, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    constants, start, sliced = parts_of_scan(equation, operands)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(equation.params["jaxpr"], [*constants, *carry, *slices])
        return results[: len(carry)], results[len(carry) :]

    length, reverse = equation.params["length"], equation.params["reverse"]
    carry, stacked = jax.lax.scan(step, start, sliced, length, reverse)
    return [*carry, *stacked]


def _while(run: Run, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    params = equation.params
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return run(params["cond_jaxpr"], [*operands[:first], *carry])[0]

    def step(carry: list[Any]) -> list[Any]:
        wanted, new = goes_on(carry), run(params["body_jaxpr"], [*operands[first:last], *carry])
        if not wanted.ndim:
            return new
        # Under vmap, each example stops in its own time.
        each = [jax.lax.broadcast_in_dim(wanted, x.shape, range(wanted.ndim)) for x in new]
        return list(map(jax.lax.select, each, new, carry))

    return jax.lax.while_loop(lambda carry: goes_on(carry).any(), step, operands[last:])


def _cond(run: Run, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    branches = [functools.partial(run, branch) for branch in equation.params["branches"]]
    if platforms := equation.params.get("branches_platforms"):  # not all can be compiled here
        here = {jax.default_backend(), *(("cuda", "rocm") * (jax.default_backend() == "gpu"))}
        index = next(i for i, names in enumerate(platforms) if names is None or here & set(names))
        return branches[index](operands[1:])
    return jax.lax.switch(operands[0], branches, operands[1:])


def _shard_map(run: Run, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    def body(*parts: Any) -> list[Any]:
        return run(equation.params["jaxpr"], parts)

    return shard_map_like(equation, body, list(equation.params["out_specs"]))(*operands)


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map}
