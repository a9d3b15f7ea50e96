"""Classifying images with a trained model."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from zoo._errors import UsageError
from zoo._inspection import takes
from zoo._parallel.batched import batched
from zoo._runs.trained import Trained
from zoo._sharding.batch import shard_batch
from zoo._sharding.placement import to_host
from zoo.data import ImageFormat, batches
from zoo.data._find import find_splits
from zoo.data._folders import Photos, files_under, photos_in
from zoo.data._images import ImageSource
from zoo.data._load import open_source
from zoo.models._extras import Extras
from zoo.models._registry import family_of

_BATCH = 32


@dataclasses.dataclass
class _Inputs:
    sources: list[ImageSource]

    def __post_init__(self) -> None:
        self.firsts = np.cumsum([0, *map(len, self.sources)])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        which = int(np.searchsorted(self.firsts, index, "right")) - 1
        example = self.sources[which]._with_id(index - self.firsts[which])
        return {"image": example["image"], "id": example["id"]}


def _open(name: str, images: ImageFormat) -> ImageSource:
    if Path(name).is_dir() and (photos := photos_in(files_under(Path(name)))):
        read: Any = lambda: Photos(photos)  # noqa: E731
    else:
        splits = find_splits(name)
        read = splits.get("test") or next(iter(splits.values()))
    source = open_source(read, name, images, None, None)
    if not isinstance(source, ImageSource):
        raise UsageError(f"{name} holds text, not images.")
    return source


@eqx.filter_jit
def _best(
    model: Any,
    state: eqx.nn.State | None,
    images: ImageFormat,
    pixels: jax.Array,
    independent: bool,
) -> tuple[jax.Array, jax.Array]:
    call, x = batched(model), images(pixels)
    if state is None:
        logits = call(x)
    else:
        logits, _ = call(x, state=state) if takes(model, "state") else call(x, state)
    logits = logits.astype("float32")
    if logits.shape[-1] == 1:  # as in losses.classification
        logits = jax.numpy.pad(logits, [(0, 0), (1, 0)])
    probabilities = jax.nn.sigmoid(logits) if independent else jax.nn.softmax(logits)
    return probabilities.argmax(-1), probabilities.max(-1)


def predict(trained: Trained, inputs: Sequence[str]) -> Iterator[tuple[str, str, float]]:
    """The id, label and probability of each image. Mistakes are raised before the first."""
    if trained.kind not in (None, "image"):
        raise UsageError(
            f"{trained.source} is a {type(trained.model).__name__}, and zoo predict takes a "
            "classifier of images, or a Whisper. `zoo models` lists them."
        )
    images, classes = trained.images, trained.classes
    source = _Inputs([_open(name, images) for name in inputs])
    if family_of(trained.model) is not None and vars(trained.model).get("head", True) is None:
        raise UsageError(f"{trained.source} has no classifier head.")

    config = vars(trained.model).get("config")
    problem = Extras.of(config).config.get("problem_type") if family_of(trained.model) else None
    if problem == "regression":
        raise UsageError(f"{trained.source} is a regression, so its outputs are no classes.")
    independent = problem == "multi_label_classification"
    if classes and len(classes) == 1 and trained.run is None:  # the name of a single logit
        classes = (f"not {classes[0]}", classes[0])

    def rows() -> Iterator[tuple[str, str, float]]:
        for batch in batches(source, _BATCH, shuffle=False, workers=4):
            with jax.set_mesh(trained.mesh):
                pixels = shard_batch(batch["image"], trained.mesh)
                found = to_host(_best(*trained.with_state, images, pixels, independent))
            for name, label, probability in zip(batch["id"], *found, strict=True):
                yield str(name), classes[label] if classes else str(label), float(probability)

    return rows()
