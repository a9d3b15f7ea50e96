"""Classifying images with a trained model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from zoo._errors import UsageError
from zoo._inspection import takes
from zoo._kernels.selector import tuned_kernels
from zoo._parallel.batched import batched
from zoo._runs.labels import problem_type_of, ranked
from zoo._runs.trained import Trained
from zoo._sharding.batch import shard_batch
from zoo._sharding.placement import to_host
from zoo._storage import as_named, path_of, readable
from zoo.data import ImageFormat, batches
from zoo.data._find import find_splits
from zoo.data._folders import Photos, files_under, photos_in
from zoo.data._images import ImageSource
from zoo.data._load import open_source
from zoo.models._formats.registry import family_of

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
    if (
        not name.startswith("tfds:")
        and path_of(name).is_dir()
        and (photos := photos_in(files_under(readable(name))))
    ):
        read: Any = lambda: Photos(photos)  # noqa: E731
    else:
        splits = find_splits(name)
        read = splits.get("test") or next(iter(splits.values()))
    source = open_source(read, name, images, None, None)
    if not isinstance(source, ImageSource):
        raise UsageError(f"{name} holds text, not images.")
    return source


@eqx.filter_jit
def _logits(
    model: Any, state: eqx.nn.State | None, images: ImageFormat, pixels: jax.Array
) -> jax.Array:
    call, x = batched(model), images(pixels)
    if state is None:
        return call(x)
    return (call(x, state=state) if takes(model, "state") else call(x, state))[0]


def predict(
    trained: Trained, inputs: Sequence[str], top_k: int
) -> Iterator[tuple[str, str, float]]:
    """Each image's id with each of its best labels. Mistakes are raised before the first."""
    if trained.kind not in (None, "image"):
        raise UsageError(
            f"{trained.source} is a {type(trained.model).__name__}, and zoo predict takes a "
            "classifier of images or texts, or a Whisper. `zoo models` lists them."
        )
    images, classes = trained.images, trained.classes
    source = _Inputs([_open(name, images) for name in inputs])
    if family_of(trained.model) is not None and vars(trained.model).get("head", True) is None:
        raise UsageError(f"{trained.source} has no classifier head.")

    problem = problem_type_of(trained.model)
    if problem == "regression":
        raise UsageError(f"{trained.source} is a regression, so its outputs are no classes.")
    independent = problem == "multi_label_classification"
    if classes and len(classes) == 1 and trained.run is None:  # the name of a single logit
        classes = (f"not {classes[0]}", classes[0])

    def rows() -> Iterator[tuple[str, str, float]]:
        for batch in batches(source, _BATCH, shuffle=False, workers=4):
            with jax.set_mesh(trained.mesh), tuned_kernels():
                pixels = shard_batch(batch["image"], trained.mesh)
                found = to_host(_logits(*trained.with_state, images, pixels))
            for name, logits in zip(batch["id"], found, strict=True):
                for label, probability in ranked(logits, classes, independent)[:top_k]:
                    yield as_named(str(name)), label, probability

    return rows()
