import json
import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from click.testing import CliRunner

import zoo
from zoo._cli.app import zoo as _commands
from zoo._generation.request import make_request
from zoo._generation.route import can_cache
from zoo.models._formats.registry import families

KEY = jax.random.key(0)


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def deep(*values):
    """A case that only `make test-deep` runs."""
    return pytest.param(*values, marks=pytest.mark.deep)


def each_family(quick):
    """Cases of every registered family. Those not named are slow."""
    return [
        pytest.param(family, id=name, marks=() if name in quick else pytest.mark.slow)
        for family in families()
        for name in [family.model.__name__]
    ]


# Each is built of the same layers as a family that is not listed here, or nearly so.
_LIKE_ANOTHER = {
    *("Llama", "Gemma2", "Phi3", "OLMo2", "GPTNeoX", "Mixtral", "Qwen3MoE"),
    *("SmolLM3", "OLMo3", "Qwen3Next"),
    *("RoBERTa", "XLMRoBERTa", "DistilBERT", "MPNet", "ModernBERT"),
    *("BART", "Whisper", "ViT", "DINOv2"),
}


def each_structure(quick):
    """As `each_family`, but those that are like another are left to `make test-deep`."""
    return [
        pytest.param(*case.values, id=case.id, marks=pytest.mark.deep)
        if case.id in _LIKE_ANOTHER
        else case
        for case in each_family(quick)
    ]


def draws(count):
    """Hypothesis's settings for this many examples; in a deep run, for some times as many."""
    return hypothesis.settings(max_examples=count * int(os.environ.get("ZOO_DEPTH", 1)))


def random_model(make, *arguments, **keywords):
    """With random NumPy weights, which takes no compilation."""
    shapes = eqx.filter_eval_shape(lambda: make(*arguments, **keywords, key=KEY))
    return zoo.testing.with_random_weights(shapes)


def mesh(**sizes):
    return zoo.make_mesh(**{"data": 1, **sizes})


def held(x):
    """The shape of the part of `x` on each device."""
    (shape,) = {shard.data.shape for shard in x.addressable_shards}
    return shape


def arrays(tree):
    return jax.tree.leaves(zoo.to_host(eqx.filter(tree, eqx.is_array)))


def assert_close(found, expected, rtol=1e-5, atol=1e-6):
    found, expected = arrays(found), arrays(expected)
    assert found
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol, atol, equal_nan=False)


def assert_equal(found, expected):
    assert_close(found, expected, 0, 0)


def mlp(sizes=(12, 24, 16, 4), **options):
    return zoo.models.MLP(sizes, key=KEY, **options)


def examples(count=16, features=12, classes=4, seed=0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, features), np.float32)
    return {"x": x, "y": random.integers(0, classes, count, np.int32)}


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("f4"), labels).mean()


def loss_fn(model, batch, key):
    return cross_entropy(zoo.batched(model)(batch["x"], key=key), batch["y"])


def plain_training(model, optimizer, batches):
    """The reference: Equinox and optax, with no mesh and nothing of the Trainer's."""
    optimizer = optax.with_extra_args_support(optimizer)

    @eqx.filter_jit
    def step(model, opt_state, batch):
        def loss(model):
            return cross_entropy(jax.vmap(model)(batch["x"]), batch["y"])

        value, grads = eqx.filter_value_and_grad(loss)(model)
        params = eqx.filter(model, eqx.is_inexact_array)
        updates, opt_state = optimizer.update(grads, opt_state, params, value=value)
        return eqx.apply_updates(model, updates), opt_state

    opt_state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for batch in batches:
        model, opt_state = step(model, opt_state, batch)
    return model


def start(on, model=None, optimizer=None, loss=loss_fn, model_state=None, **options):
    trainer = zoo.Trainer(loss, optimizer or optax.sgd(0.1), on, **options)
    return trainer, trainer.init(model or mlp(), key=KEY, model_state=model_state)


def collectives(model, batch, on, loss=None, phase=None, **options):
    """Of a training step with SGD. The default loss sums the outputs, so it adds one scalar."""
    loss = loss or (lambda model, x, key: (zoo.batched(model)(x) ** 2).sum())
    report = zoo.explain(zoo.Trainer(loss, optax.sgd(0.1), on, **options), model, batch)
    assert not report.unread
    return [c for c in report.collectives if phase in (None, c.phase)]


def forward_collectives(model, inputs, on):
    found = collectives(model, inputs, on, phase="forward")
    return [c.kind for c in found if c.bytes > 4 for _ in range(c.count)]


def python(*arguments, cwd=None, timeout=400, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=timeout,
        env={**os.environ, **environment},
    )


def script(source, *arguments, **options):
    result = python("-c", source, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def cli(*arguments):
    """The command in this process, which is quicker. Its errors come as exceptions."""
    result = CliRunner().invoke(_commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def command(*arguments, code=0, **options):
    result = python("-m", "zoo", *arguments, **options)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


TINY = Path(__file__).parent / "fixtures/tiny"
CHECKPOINTS = sorted(folder.name for folder in TINY.iterdir())


needs_transformers = pytest.mark.skipif(
    "TRANSFORMERS_PYTHON" not in os.environ, reason="needs TRANSFORMERS_PYTHON"
)


def in_transformers(*arguments, script="reference.py"):
    line = [os.environ["TRANSFORMERS_PYTHON"], TINY.parent / script, *arguments]
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout or "null")


def in_peft(*arguments):
    return in_transformers(*arguments, script="reference_tuning.py")


def recorded(path):
    """What transformers was given and what it returned: inputs, keywords, and the whole record."""
    record = dict(np.load(path))
    inputs = record["inputs"]
    inputs = np.float32(inputs) / 127.5 - 1 if inputs.dtype == np.uint8 else inputs
    keywords = record.keys() & {"mask", "decoder_tokens", "tokens"}
    return inputs, {name: record[name] for name in keywords}, record


def unpadded(outputs, options):
    """Without the rows of padding, where an output has one for each of the masked tokens."""
    has_rows = outputs.ndim == 3 and options.keys() == {"mask"}
    return np.array(outputs)[options["mask"]] if has_rows else np.array(outputs)


@eqx.filter_jit
def _forward(model, inputs, options):
    return zoo.batched(model)(inputs, **options)


def forward(model, inputs, on=None, **options):
    with jax.set_mesh(on or mesh()), zoo.tuned_kernels():
        return _forward(model, inputs, options)


def tokens(*shape, vocab=53, seed=0):
    return np.random.default_rng(seed).integers(0, vocab, shape, np.int32)


def llama(kind="Llama", **changes):
    settings = {"vocab_size": 53, "hidden_size": 32, "num_layers": 2, "num_heads": 4}
    settings |= {"intermediate_size": 48, "max_length": 64, "init_std": 0.2, **changes}
    config = getattr(zoo.models, f"{kind}Config")(**settings)
    return zoo.init_sharded(lambda key: getattr(zoo.models, kind)(config, key=key), mesh(), key=KEY)


def uses_a_cache(model, prompts):
    return can_cache(eqx.nn.inference_mode(model), make_request(model, prompts), 4)


def on_random_weights(make, seed=0):
    model = zoo.testing.with_random_weights(eqx.filter_eval_shape(make), seed)
    return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, model)


def as_subclass(part, cls):
    new = object.__new__(cls)
    vars(new).update(vars(part))
    return new
