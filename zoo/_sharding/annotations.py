"""Attaching splits to weights, and finding them again."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from zoo._base import UsageError, first_few, mark_of, marked
from zoo._sharding.split import REPLICATED, Split, check_split, rank_error

T = TypeVar("T")
_SPLIT, _NDIM, _STACKED, _STATISTIC = "zoo.split", "zoo.ndim", "zoo.stacked", "zoo.statistic"
# The mark of a module that rounds its weights when it is called, and only then gathers them.
ROUNDS = "rounds"


def param(
    split: Split | Callable[[Any], Split] = REPLICATED, *, ndim: int | None = None, **kwargs: Any
) -> Any:
    """Declares a module's field as a weight, and says how it splits.

    Args:
        split: a `Split`, or a function from the module to one.
        ndim: the weight's own rank, for telling layer axes apart where the split is `REPLICATED`.
        kwargs: go to `eqx.field`.

    Example:
        `weight: jax.Array = zoo.param(zoo.COLUMN)`
    """
    if not callable(split):
        check_split(split, "The argument of zoo.param")
    metadata = {**kwargs.pop("metadata", {}), _SPLIT: split, _NDIM: ndim}
    return eqx.field(metadata=metadata, **kwargs)


def stacked_field() -> Any:
    """Declares that every array under a field has one more leading layer axis."""
    return eqx.field(metadata={_STACKED: True})


def statistic_field(**kwargs: Any) -> Any:
    """Declares a vector that is measured rather than trained."""
    return eqx.field(metadata={_STATISTIC: True, _NDIM: 1}, **kwargs)


def shape_of(array: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    """As JAX would take it, which is in 32 bits for a NumPy array of 64."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)


def is_shaped(x: Any) -> bool:
    """An array, or the abstract stand-in for one."""
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of a tree, with what the modules around it say about it."""

    path: str
    value: Any
    split: Split = REPLICATED
    layer_axes: int = 0
    stacks: int = 0  # how many of the layer axes belong to a Stack
    uses: tuple[str, ...] = ()  # the axes that its modules work along: a class's `_mesh_axes`
    follows: str | None = None  # in optimizer state: the path of the weight it belongs to
    is_statistic: bool = False  # measured rather than trained
    is_over_data: bool = False  # of optimizer state that is split further than its weight
    is_initial_state: bool = False  # the stored value of an eqx.nn.StateIndex
    is_bias: bool = False
    is_rounded_later: bool = False

    @property
    def is_state(self) -> bool:
        return self.is_statistic or self.is_initial_state

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)


def path_name(keys: Iterable[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


def _is_boundary(x: Any) -> bool:
    return isinstance(x, eqx.Module) or (isinstance(x, tuple) and hasattr(x, "_fields"))


def _children(node: Any, stop: Callable[[Any], bool]) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node and stop(x))


def _metadata(cls: type) -> dict[str, Mapping[str, Any]]:
    return {field.name: field.metadata for field in dataclasses.fields(cls)}


def split_of(module: eqx.Module, name: str) -> Split:
    """The split of one of a module's own weights: `annotate`'s if any, else the declared one."""
    if name in (overrides := dict(mark_of(module, "splits", ()))):
        # Under a vmap or a scan over the module, its weights have lost their leading dimensions.
        split, weight = overrides[name], vars(module).get(name)
        if isinstance(weight, jax.core.Tracer) and weight.ndim < len(split.axes):
            axes = split.axes[len(split.axes) - weight.ndim :]
            return Split(*axes, unit=split.unit) if any(axes) else REPLICATED
        return split
    split = _metadata(type(module)).get(name.partition(".")[0], {}).get(_SPLIT, REPLICATED)
    where = f"The split of {type(module).__name__}.{name}"
    return check_split(split(module) if callable(split) else split, where)


def _own_rank(module: eqx.Module, name: str) -> int | None:
    if isinstance(module, eqx.nn.Linear | eqx.nn.Embedding):
        return {"weight": 2, "bias": 1}.get(name)
    if isinstance(module, eqx.nn.Conv | eqx.nn.ConvTranspose):
        return module.num_spatial_dims + (2 if name == "weight" else 1)
    if isinstance(module, eqx.nn.LayerNorm | eqx.nn.RMSNorm):
        return len(module.shape)
    return _metadata(type(module)).get(name, {}).get(_NDIM)


def walk(tree: PyTree) -> list[Leaf]:
    """Every leaf, in the order of `jax.tree.leaves`."""
    return list(_walk(tree, Leaf("", None), None, ""))


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _walk(node: Any, at: Leaf, owner: eqx.Module | None, local: str) -> Iterator[Leaf]:
    if isinstance(node, eqx.Module):
        owner, local = node, ""
        is_initial = at.is_initial_state or isinstance(node, eqx.nn.StateIndex)
        uses = [
            axis for axis in getattr(node, "_mesh_axes", ()) if axis != "pipeline" or not at.stacks
        ]
        at = dataclasses.replace(
            at,
            is_initial_state=is_initial,
            uses=(*at.uses, *uses),
            is_rounded_later=at.is_rounded_later or mark_of(node, ROUNDS) is not None,
        )
    # optax keeps copies of the model's structure in the fields of its named tuples.
    from_optax = _is_boundary(node) and type(node).__module__.startswith("optax")
    for keys, child in _children(node, _is_boundary)[0]:
        name, field = path_name(keys), path_name(keys[:1])
        if from_optax or field == "opt_state":
            follows: str | None = path_name(keys[1:])
        else:
            follows = None if at.follows is None else _join(at.follows, name)
        marks = _metadata(type(node)).get(field, {}) if isinstance(node, eqx.Module) else {}
        leaf = dataclasses.replace(
            at,
            path=_join(at.path, name),
            follows=follows,
            stacks=at.stacks + (_STACKED in marks),
            is_statistic=_STATISTIC in marks,
            is_over_data=at.is_over_data
            or (field == "opt_state" and getattr(node, "split_optimizer", False)),
        )
        if _is_boundary(child):
            yield from _walk(child, leaf, owner, _join(local, name))
        elif owner is None or not is_shaped(child):
            yield dataclasses.replace(leaf, value=child)
        else:
            yield _describe(dataclasses.replace(leaf, value=child), owner, _join(local, name))


def _describe(leaf: Leaf, owner: eqx.Module, name: str) -> Leaf:
    split, ndim = split_of(owner, name), len(leaf.shape)
    own_rank = _own_rank(owner, name)
    if len(split.axes) > ndim - leaf.stacks:
        if leaf.follows is None:
            raise rank_error(leaf.path, leaf.shape[leaf.stacks :], split)
        split = REPLICATED  # factored optimizer state, such as Adafactor's
    rank = len(split.axes) or own_rank or ndim - leaf.stacks
    return dataclasses.replace(
        leaf, split=split, layer_axes=max(ndim - rank, 0), is_bias=name == "bias"
    )


def weights_in(tree: PyTree) -> list[Leaf]:
    """The leaves that are arrays."""
    return [leaf for leaf in walk(tree) if is_shaped(leaf.value)]


def parts_of(tree: PyTree, cls: Any) -> dict[str, Any]:
    """The outermost instances of `cls`, by their paths."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, cls))
    return {path_name(keys): node for keys, node in nodes if isinstance(node, cls)}


def map_modules(change: Callable[[Any, str], Any], tree: PyTree, path: str = "") -> PyTree:
    """Replaces each module by `change(module, path)`, from the innermost on."""
    children, structure = jax.tree.flatten_with_path(
        tree, is_leaf=lambda x: x is not tree and isinstance(x, eqx.Module)
    )
    changed = [
        map_modules(change, x, _join(path, path_name(keys))) if isinstance(x, eqx.Module) else x
        for keys, x in children
    ]
    tree = jax.tree.unflatten(structure, changed)
    return change(tree, path) if isinstance(tree, eqx.Module) else tree


def splits_of(model: PyTree) -> dict[str, Split]:
    """Each array's split, by its attribute path.

    Args:
        model: any tree of modules and arrays, real or abstract.
    """
    return {leaf.path: leaf.split for leaf in weights_in(model)}


def matching(
    pattern: str, paths: Iterable[str], what: str = "weight", *, needed: bool = True
) -> list[str]:
    """The paths that a pattern names: `*` stays within a segment, `**` is any number of them."""
    paths = list(paths)
    regex = "".join(
        r"(?:[^.]+\.)*" if part == "**" else re.escape(part).replace(r"\*", "[^.]*") + r"\."
        for part in pattern.split(".")
    )
    found = [path for path in paths if re.fullmatch(regex, f"{path}." if path else "")]
    if needed and not found:
        raise UsageError(
            f"The pattern {pattern!r} matches no {what}. In a pattern, * is one segment and ** "
            f"any number. The paths are: {first_few(paths, 12) or 'none'}"
        )
    return found


def annotate(model: T, splits: Mapping[str, Split]) -> T:
    """A copy of any Equinox model in which the weights matching each pattern split as given.

    Args:
        model: the model, whose arrays the copy shares.
        splits: maps patterns of attribute paths to splits. In a pattern `*` is one segment and
            `**` any number. The last match wins.

    Example:
        `zoo.annotate(model, {"**.up.weight": zoo.COLUMN, "**.down.weight": zoo.ROW})`
    """
    paths = [leaf.path for leaf in weights_in(model) if not leaf.is_state]
    chosen = {
        path: check_split(split, f"The value for {pattern!r}")
        for pattern, split in splits.items()
        for path in matching(pattern, paths)
    }
    return _annotate(model, "", chosen, {leaf.path: leaf for leaf in weights_in(model)})


def _annotate(node: Any, prefix: str, chosen: dict[str, Split], leaves: dict[str, Leaf]) -> Any:
    children, structure = _children(node, lambda x: isinstance(x, eqx.Module))
    rebuilt, own = [], {}
    for keys, child in children:
        name = path_name(keys)
        path = _join(prefix, name)
        if isinstance(child, eqx.Module):
            child = _annotate(child, path, chosen, leaves)
        elif path in chosen:
            if not isinstance(node, eqx.Module):
                raise UsageError(
                    f"{path} is not inside an eqx.Module, so nothing can carry its annotation. "
                    "Make it a field of one."
                )
            own[name], shape = chosen[path], leaves[path].shape[leaves[path].stacks :]
            if len(own[name].axes) not in (0, _own_rank(node, name) or len(shape), len(shape)):
                raise rank_error(path, shape, own[name])
        rebuilt.append(child)
    node = jax.tree.unflatten(structure, rebuilt)
    if not own:
        return node
    # An annotation that says what the module says anyway leaves it with the structure that it had.
    splits = dict(mark_of(node, "splits", ())) | own
    changed = [(name, x) for name, x in sorted(splits.items()) if not _declares(node, name, x)]
    return marked(node, splits=tuple(changed) or None)


def _declares(module: eqx.Module, name: str, split: Split) -> bool:
    """Not by a function, whose answer may change with the other weights' annotations."""
    declared = _metadata(type(module)).get(name.partition(".")[0], {}).get(_SPLIT, REPLICATED)
    return split == declared
