"""The checks that every family passes, zoo's own and yours."""

import tempfile
import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from zoo import losses
from zoo._base import Loss, ShardingWarning, UsageError
from zoo._generation import generate
from zoo._parallel import batched
from zoo._pretrained import from_pretrained, save_pretrained
from zoo._sharding import mesh_from, parts_of, to_host, weights_in
from zoo.models import Family, families, image_side, inputs_of
from zoo.testing._meshes import Meshes
from zoo.testing._mismatch import Mismatch
from zoo.testing._shards import check_shards
from zoo.testing._training import assert_same_training
from zoo.testing._weights import with_random_weights


def assert_family_works(
    family: Family, config: Any = None, meshes: Meshes = None, **options: Any
) -> None:
    """Puts a registered family through the checks of zoo's own, with random weights.

    An export must load again, into shards, with the same weights and outputs. `tensor` must split
    most of the weights. Training must equal one device's. A model that generates must give the
    tokens that its whole forward pass predicts.

    Args:
        family: the family.
        config: a tiny one; by default `family.example(4)`.
        meshes: to train on, as in `assert_same_training`.
        options: further arguments of that, such as `steps` and `kernels`.
    """
    if family not in families():
        raise UsageError("Call zoo.models.register_family(family) first.")
    if config is None and family.example is None:
        raise UsageError("Pass a tiny config, or give the Family an `example`.")
    config = family.example(4) if config is None and family.example else config
    model = with_random_weights(eqx.filter_eval_shape(family.model, config, key=jax.random.key(0)))
    loss, batch = example_task(family, config)
    inputs = (batch["tokens"],) if family.kind == "decoder" else batch
    loaded = _check_round_trip(eqx.nn.inference_mode(model), inputs)
    if family.kind == "decoder":
        _check_generation(loaded, (), inputs[0][:2, :4])
    elif family.kind in ("seq2seq", "speech"):
        _check_generation(loaded, (inputs[0][:2],), np.full((2, 1), config.start_id))
    state = eqx.nn.State(model) if parts_of(model, eqx.nn.StateIndex) else None
    assert_same_training(model, loss, batch, meshes, model_state=state, **options)


def example_task(family: Family, config: Any) -> tuple[Any, Any]:
    """A loss, and a batch for it."""
    random = np.random.default_rng(0)
    inputs = tuple(
        random.standard_normal((8, *shape), np.float32)
        if vocabulary is None
        else random.integers(0, vocabulary, (8, *shape), np.int32)
        for shape, vocabulary in inputs_of(family.kind, config, 8, image_side(config, 16)).values()
    )
    if family.kind == "decoder":
        return losses.language_modeling, {"tokens": inputs[0]}
    return _mean_square, inputs


def _mean_square(model: Any, inputs: Any, key: PRNGKeyArray, state: Any = None) -> Loss:
    if state is None:
        outputs = batched(model)(*inputs, key=key)
    else:
        outputs, state = batched(model)(*inputs, state=state, key=key)
    return Loss(((outputs - 1) ** 2).mean(), state=state)


@eqx.filter_jit
def _outputs(model: Any, inputs: Any) -> Any:
    return batched(model)(*inputs)


def _check_round_trip(model: Any, inputs: Any) -> Any:
    mesh = mesh_from({"tensor": 2})
    with tempfile.TemporaryDirectory() as folder:
        save_pretrained(model, folder)
        with warnings.catch_warnings(action="ignore", category=ShardingWarning):
            loaded = from_pretrained(folder, mesh)
    check_shards(loaded, mesh)
    weights = [leaf.value for leaf in weights_in(loaded)]
    split = sum(x.size for x in weights if not x.is_fully_replicated) / sum(x.size for x in weights)
    if split < 0.5:
        raise Mismatch(f"tensor=2 splits only {split:.0%} of the weights. Annotate more.")
    found, expected = _outputs(to_host(loaded), inputs), _outputs(model, inputs)
    if not eqx.tree_equal(found, expected, rtol=1e-5, atol=1e-5):
        raise Mismatch(
            "Exported and loaded again, the model computes something else. Check that read_config "
            "undoes write_config, and that no two weights have one name."
        )
    return loaded


def _check_generation(model: Any, source: tuple[Any, ...], prompts: np.ndarray) -> None:
    """`source` holds the encoder's input, if there is an encoder."""
    new = np.asarray(generate(model, source[0] if source else prompts, 4))
    logits = _outputs(to_host(model), (*source, np.concatenate([prompts, new], axis=1)))
    expected = np.argmax(logits, -1)[:, prompts.shape[1] - 1 : -1]
    if not np.array_equal(new, expected):
        raise Mismatch(
            f"The model generates {new.tolist()}, but its forward pass over those tokens predicts "
            f"{expected.tolist()}. Does a token see later ones?"
        )
