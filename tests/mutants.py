"""Plants realistic sharding faults, one at a time, and checks that the property tests catch each.

    python -m tests.mutants [WORD...]    # only the faults whose names have one of these words

Each is planted in a copy of the package. A fault counts as caught only if an assertion fails.
"""

import concurrent.futures
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
FAILED_ASSERTIONS = ("AssertionError", "assert", "zoo.testing._mismatch.Mismatch")


class Mutant(NamedTuple):
    """`likely` selects the tests to try first, which only saves time."""

    name: str
    file: str
    old: str
    new: str
    likely: str


def size_of(axis):
    return f"jax.sharding.get_abstract_mesh().shape.get('{axis}', 1)"


def per_shard(function, axis, dim):
    """Code that applies a function to each device's part of an array, as in a bare shard_map."""
    parts = f"jnp.array_split(a, min({size_of(axis)}, a.shape[{dim}]), {dim})"
    return f"(lambda a: jnp.concatenate([({function})(part) for part in {parts}], {dim}))"


MUTANTS = [
    Mutant(
        "a bias added before the all-reduce",
        "nn/_linear.py",
        "return add_bias(y, layer.bias)",
        f"import jax; copies = {size_of('tensor')} if split.axes == (None, 'tensor') else 1\n"
        "        return add_bias(y, None if layer.bias is None else copies * layer.bias)",
        "Linear-tensor or FeedForward-tensor",
    ),
    Mutant(
        "batch statistics per shard",
        "nn/_norm.py",
        "mean = jax.lax.pmean(y.mean(space), BATCH_AXIS)",
        "means = jax.lax.all_gather(y.mean(space), BATCH_AXIS)\n"
        f"            mean = means[: -(-len(means) // {size_of('data')})].mean(0)",
        "statistics",
    ),
    Mutant(
        "a norm over each device's features",
        "nn/_norm.py",
        "return normalise(x, weight, bias)",
        f"return normalise({per_shard('lambda p: p / jnp.abs(p).mean()', 'tensor', -1)}(x)"
        f" if {size_of('tensor')} > 1 else x, weight, bias)",
        "Block-tensor",
    ),
    Mutant(
        "a softmax over each device's vocabulary",
        "_kernels/label_loss.py",
        "logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))",
        per_shard("lambda p: p - jax.lax.stop_gradient(p.max(-1, keepdims=True))", "tensor", -1)
        + "(jnp.maximum(logits, -1e9))",
        "a_family_trains and GPT2",
    ),
    Mutant(
        "a ring that stops one turn early",
        "_kernels/attention/blockwise.py",
        "length=ring.size)",
        "length=max(ring.size - 1, 1))",
        "Attention-tensor-context",
    ),
    Mutant(
        "a ring whose positions restart on each device",
        "_parallel/ring.py",
        "jnp.arange(0, len(arrays[0]), size))",
        "jnp.arange(0, len(arrays[0]), size) % (len(arrays[0]) // devices))",
        "context",
    ),
    Mutant(
        "a ring that attends to its own padding",
        "_parallel/ring.py",
        "pad_to_multiple(segments.keys, multiple, PADDING)",
        "pad_to_multiple(segments.keys, multiple)",
        "test_the_ring",
    ),
    Mutant(
        "one dropout key for all shards",
        "_parallel/batching.py",
        "jax.random.split(key, size) if",
        f"jax.random.split(key, size)[jnp.arange(size) % -(-size // {size_of('data')})] if",
        "dropout",
    ),
    Mutant(
        "one dropout key for all stages",
        "_parallel/pipeline.py",
        "jnp.moveaxis(staged(a, 2), 2, 0), per_layer)",
        "jnp.moveaxis(staged(a, 2), 2, 0)[:1].repeat(stages, 0), per_layer)",
        "dropout",
    ),
    Mutant(
        "a mean of microbatches' means",
        "_train/microbatches.py",
        "weight, metrics, grads = _zero_if_empty(measured)",
        "weight, metrics, grads = _zero_if_empty(measured)._replace(weight=jnp.ones(()))",
        "plain_equinox",
    ),
    Mutant(
        "gradients summed over data instead of averaged",
        "_train/step.py",
        "params, grads = before_update((self._as_updated(params), self._as_updated(grads)))",
        f"grads = jax.tree.map(lambda g: g * {size_of('data')}, grads)",
        "Linear-tensor-data",
    ),
    Mutant(
        "a constraint that replicates a layer's output",
        "nn/_linear.py",
        "y = constrain(y, output_split(split))",
        "y = constrain(y, Split(None))",
        "one_all_reduce or stay_split",
    ),
    Mutant(
        "a constraint that replicates the batch",
        "_sharding/batch.py",
        "constrain_spec(x, PartitionSpec(axes, *rest))",
        "constrain_spec(x, PartitionSpec(None, *rest))",
        "stay_split",
    ),
    Mutant(
        "a step that leaves optimizer state replicated",
        "_sharding/layouts.py",
        "return Placement(leaf, weight.groups)",
        "return Placement(leaf, [()] * len(leaf.shape))",
        "save_on_one",
    ),
    Mutant(
        "heads cut in two",
        "_sharding/layouts.py",
        "(count_of(group, sizes) * split.unit)",
        "count_of(group, sizes)",
        "documented_rule",
    ),
    Mutant(
        "fsdp on the smallest dimension",
        "_sharding/layouts.py",
        "groups[max(fitting,",
        "groups[min(fitting,",
        "documented_rule",
    ),
    Mutant(
        "key heads tiled where they should be repeated",
        "nn/_heads.py",
        "jnp.repeat(x, copies, axis=1)",
        "jnp.tile(x, (1, copies, 1))",
        "key_heads",
    ),
    Mutant(
        "pipeline stages in the wrong order",
        "_parallel/pipeline.py",
        "lambda a: staged(a, 0), layers)",
        "lambda a: staged(a, 0)[::-1], layers)",
        "Stack-pipeline",
    ),
    Mutant(
        "a pipeline that gives each stage the first stage's masks",
        "_parallel/pipeline.py",
        "which = jnp.clip(time - stage_ids, 0, count - 1)",
        "which = jnp.clip(time - 0 * stage_ids, 0, count - 1)",
        "Stack-pipeline or dropout",
    ),
    Mutant(
        "tokens that come back from the wrong device's experts",
        "_parallel/experts.py",
        "exchange(results.reshape(*sent.shape, -1))",
        "exchange(jnp.roll(results.reshape(*sent.shape, -1), 1, 0))[:, ::-1]",
        "MixtureOfExperts-tensor-expert",
    ),
    Mutant(
        "experts numbered on each device as on the first",
        "_parallel/experts.py",
        "arrived(tokens.chosen, -1) - first",
        "arrived(tokens.chosen, -1)",
        "MixtureOfExperts-tensor-expert",
    ),
    Mutant(
        "a tile that runs over into the next expert's rows",
        "_kernels/experts/grouped.py",
        "(row >= own) & (row < ends[group])",
        "row >= own",
        "test_experts",
    ),
    Mutant(
        "a fused kernel that attends to its own padding",
        "_kernels/attention/by_heads.py",
        "multiple, PADDING)",
        "multiple)",
        "test_splash",
    ),
    Mutant(
        "a tied table's gradient from one shard of the batch",
        "nn/_read_out_loss.py",
        "jnp.broadcast_to(a, (shards, *a.shape))",
        "jnp.stack([a, *[jax.lax.stop_gradient(a)] * (shards - 1)])",
        "a_family_trains and Llama",
    ),
    Mutant(
        "an accelerator's attention that forgets the window",
        "_kernels/attention/forms.py",
        " and pattern.window is None:",
        ":",
        "test_attention",
    ),
]


def first_failure(folder, selection):
    """The test that fails first, with its error; or None."""
    line = [sys.executable, "-m", "pytest", "-qx", "--tb=line", "tests/properties", "-k", selection]
    line += ["-m", "not slow and not deep"]
    environment = {**os.environ, "HYPOTHESIS_PROFILE": "mutants", "COLUMNS": "300"}
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stdout + done.stderr)
    return re.search(r"^FAILED \S+::(\S+) - (.*)", done.stdout, re.M)


def is_caught(mutant):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("zoo", "tests"):
            shutil.copytree(ROOT / part, folder / part)
        shutil.copy(ROOT / "pyproject.toml", folder)
        file = folder / "zoo" / mutant.file
        file.write_text(file.read_text().replace(mutant.old, mutant.new))
        failure = first_failure(folder, mutant.likely) or first_failure(
            folder, f"not ({mutant.likely})"
        )
    if failure is None:
        print(f"SURVIVED  {mutant.name}", flush=True)
        return False
    caught = failure[2].startswith(FAILED_ASSERTIONS)
    print(
        f"caught    {mutant.name}: {failure[1]}"
        if caught
        else f"CRASHED   {mutant.name}: {failure[2]}",
        flush=True,
    )
    return caught


def stale():
    """The faults that no longer fit the source."""
    return [m.name for m in MUTANTS if (ROOT / "zoo" / m.file).read_text().count(m.old) != 1]


def main():
    if stale():
        sys.exit(f"Fit these to the source again: {'; '.join(stale())}")
    chosen = [m for m in MUTANTS if not sys.argv[1:] or any(w in m.name for w in sys.argv[1:])]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        caught = sum(pool.map(is_caught, chosen))
    print(f"The property tests caught {caught} of {len(chosen)} faults.")
    sys.exit(caught < len(chosen) or not chosen)


if __name__ == "__main__":
    main()
