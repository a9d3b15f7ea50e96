"""A pytest plugin that counts what the property tests really split, and prints the table."""

import collections

import equinox as eqx
import jax
import pytest

import zoo
from zoo import nn

COMMON = ("data", "fsdp", "tensor")
AXES = (*COMMON, "context", "expert", "pipeline")
USES = {
    nn.Linear: COMMON,
    nn.Conv2d: COMMON,
    nn.Embedding: COMMON,
    nn.OutputHead: COMMON,
    nn.FeedForward: COMMON,
    nn.Attention: (*COMMON, "context"),
    nn.MixtureOfExperts: (*COMMON, "expert"),
    nn.Block: (*COMMON, "context", "expert"),
    nn.Stack: AXES,
}
LEAST_EXAMPLES, LEAST_PER_CELL = 100, 3


def instances(tree, cls):
    return [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, cls)) if isinstance(x, cls)]


def axes_that_cut(tree):
    """From where the arrays are: an axis counts if neighbours along it hold different parts."""
    found = set()
    for x in filter(eqx.is_array, jax.tree.leaves(tree)):
        parts, mesh = x.sharding.devices_indices_map(x.shape), x.sharding.mesh
        for dim, axis in enumerate(mesh.axis_names):
            first, last = (mesh.devices.take(i, dim).flat[0] for i in (0, -1))
            if parts[first] != parts[last]:
                found.add(axis)
    return found


def what_splits(case):
    """Whether an annotation splits a weight; and each layer with an axis that splits its work."""
    model, batch = zoo.shard(case.model, case.mesh), zoo.shard_batch(case.batch, case.mesh)
    cells = set()
    for cls in USES:
        for layer in instances(model, cls):
            axes = axes_that_cut(layer) | (axes_that_cut(batch) & {"data"})
            if instances(layer, nn.Attention) and case.mesh.shape["context"] > 1:
                axes.add("context")  # the ring takes any length
            cells |= {f"{cls.__name__} {axis}" for axis in axes}
    return bool(axes_that_cut(model) - {"fsdp"}), sorted(cells)


@pytest.fixture
def count(record_property):
    """Call it for each example that has passed, with its case if that was trained or run."""

    def count(case=None):
        annotated, cells = (False, []) if case is None else what_splits(case)
        for name in ["drawn", *(["annotated"] if annotated else []), *cells]:
            record_property("counted", name)

    return count


counts = collections.Counter()


def pytest_addoption(parser):
    parser.addoption("--assert-splits", action="store_true", help="fail if too little was split")


def pytest_runtest_logreport(report):
    if report.when == "call":
        counts.update(value for name, value in report.user_properties if name == "counted")


def shortfalls():
    cells = [f"{cls.__name__} {axis}" for cls, axes in USES.items() for axis in axes]
    found = [f"{cell}: {counts[cell]}" for cell in cells if counts[cell] < LEAST_PER_CELL]
    if counts["annotated"] < LEAST_EXAMPLES:
        found.append(f"examples split by an annotation: {counts['annotated']}")
    return found


def pytest_sessionfinish(session):
    if session.config.getoption("assert_splits") and shortfalls():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if not counts and not config.getoption("assert_splits"):
        return
    say = terminalreporter.write_line
    terminalreporter.section("examples in which an axis really split a layer")
    say(" " * 16 + "".join(f"{axis:>10}" for axis in AXES))
    for cls, axes in USES.items():
        row = (counts[f"{cls.__name__} {axis}"] if axis in axes else "" for axis in AXES)
        say(f"{cls.__name__:<16}" + "".join(f"{cell:>10}" for cell in row))
    say(f"{counts['drawn']} examples drawn; {counts['annotated']} ran split by an annotation")
    if config.getoption("assert_splits") and shortfalls():
        say(f"TOO FEW: {'; '.join(shortfalls())}", red=True)
