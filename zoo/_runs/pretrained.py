"""`from_pretrained`, which also opens a run."""

import os
from typing import Any

from jax.sharding import Mesh

from zoo import _pretrained
from zoo._base import UsageError, absolute
from zoo._runs.directory import enclosing_run
from zoo._runs.earlier import as_checkpoint
from zoo._runs.trained import Trained
from zoo._sharding import is_tracing, mesh_from
from zoo.models import family_of


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    mesh: Mesh | None = None,
    dtype: Any = None,
    revision: str | None = None,
    *,
    bits: int | None = None,
    **options: Any,
) -> Any:
    """A Hugging Face checkpoint or a run's newest model, in inference mode and by default float32.

    Each device reads only its own slices. Under `eqx.filter_eval_shape`, only the config is read.
    A LoRA adapter in peft's format gives its base model, with the adapters as from `lora.apply`.
    A run's adapters are merged, unless its weights are quantised.

    Args:
        name_or_dir: a name on the hub, such as "openai-community/gpt2", or a folder.
        mesh: where to put the weights; by default, on one device.
        dtype: of the weights, but for the few that transformers too keeps in float32.
        revision: a branch, tag or commit on the hub.
        bits: 8 or 4 gives what `zoo.quantize` would, without ever holding a checkpoint's floats.
        options: replace fields of the model's config, such as `remat` or `sequence_parallel`.
            `dropout=0` switches off every kind of dropout.
    """
    if enclosing_run(path := absolute(name_or_dir)) is None:
        return _pretrained.from_pretrained(name_or_dir, mesh, dtype, revision, bits, **options)
    if revision is not None:
        raise UsageError(f"{name_or_dir} is a run, which has no revision. Name a checkpoint of it.")
    if is_tracing(None):
        raise UsageError("Call zoo.from_pretrained on a run outside jit and eval_shape.")
    if options:  # which only a checkpoint's config can take
        folder = as_checkpoint(str(path), False)
        return _pretrained.from_pretrained(folder, mesh, dtype, None, bits, **options)
    trained = Trained(str(path), mesh or mesh_from({}), dtype, bits=bits)
    if trained.with_state[1] is not None:
        raise UsageError(f"The model of {name_or_dir} has a state. Use zoo.load_checkpoint.")
    return trained.task.for_export(trained.model) if family_of(trained.model) else trained.model
