"""Classifying images."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from zoo._base import UsageError, as_named, first_few, path_of, readable, takes
from zoo._parallel import batched
from zoo._tasks.language import held_out_part
from zoo._tasks.measures import Track, of_labels
from zoo._tasks.ranking import problem_type_of, ranked
from zoo._tasks.task import Given, Loaded, Table, Task
from zoo._train import Report
from zoo.data import (
    PROCESSOR,
    ImageFormat,
    ImageSource,
    Photos,
    batches,
    files_under,
    find_splits,
    open_source,
    photos_in,
    write_processor,
)
from zoo.models import ViT, at_size, family_of

_BATCH = 32


class Images(Task):
    name, kinds, does = "images", ("image",), "labels images"

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return given.images is not None

    @classmethod
    def of_checkpoint(cls, name: str, model: Any, read_special_tokens: bool) -> Self:
        classes = getattr(model.config, "labels", None)
        if classes and len(classes) == 1:  # the name of a single logit
            classes = (f"not {classes[0]}", classes[0])
        return cls(Given(images=ImageFormat.from_pretrained(name), classes=classes))

    def stored(self) -> dict[str, Any]:
        """Later pictures must be resized as those in training really were."""
        fields = super().stored()
        if fields["images"] is not None and isinstance(self.given.source, ImageSource):
            fields["images"] |= self.given.source.resizing._asdict()
        return fields

    def predict(self, loaded: Loaded, inputs: Sequence[str], top_k: int = 1) -> Table:
        """Each image's id with each of its best labels."""
        if (images := self.given.images) is None:
            raise UsageError(f"{loaded.name} is not a run on images: its Recipe set no `images`.")
        source = _Inputs([_open(name, images) for name in inputs])
        if family_of(loaded.model) is not None and vars(loaded.model).get("head", True) is None:
            raise UsageError(f"{loaded.name} has no classifier head.")
        problem = problem_type_of(loaded.model)
        if problem == "regression":
            raise UsageError(f"{loaded.name} is a regression, so its outputs are no classes.")
        independent = problem == "multi_label_classification"

        def lines() -> Iterator[tuple[str, str, float]]:
            for batch in batches(source, _BATCH, shuffle=False, workers=4):
                found = loaded.run(_logits, batch["image"], images)
                for name, logits in zip(batch["id"], found, strict=True):
                    for label, share in ranked(logits, self.given.classes, independent)[:top_k]:
                        yield as_named(str(name)), label, share

        return ["id", "label", "probability"], lines()

    def evaluate(self, loaded: Loaded, name: str, track: Track, batch_size: int) -> Report:
        """The data's classes are matched with the model's by name, if it has any."""
        images, classes = self.given.images, self.given.classes
        if images is None or not isinstance(source := held_out_part(name, images), ImageSource):
            raise UsageError(f"{name} holds no labelled images for {loaded.name}.")
        if family_of(loaded.model) is not None and vars(loaded.model).get("head", True) is None:
            raise UsageError(f"{loaded.name} has no classifier head.")
        found = [
            (loaded.run(_logits, batch["image"], images), batch["label"])
            for batch in track(batches(source, batch_size, shuffle=False))
        ]
        logits, labels = map(np.concatenate, zip(*found, strict=True))
        own = list(classes or map(str, range(max(logits.shape[1], 2))))
        if source.records.class_names is None:
            own_of = {str(i): i for i in range(len(own))}
        else:
            own_of = {label: i for i, label in enumerate(own)}
        if unknown := [
            source.classes[i] for i in np.unique(labels) if source.classes[i] not in own_of
        ]:
            raise UsageError(
                f"{name} has the class {unknown[0]!r}, but {loaded.name} only {first_few(own, 10)}."
            )
        return of_labels(logits, np.array([own_of[source.classes[i]] for i in labels]), own)

    def for_export(self, model: Any) -> Any:
        if isinstance(model, ViT) and self.given.images is not None:
            return at_size(model, self.given.images.height)
        return model

    def export_files(self, model: Any) -> dict[str, str]:
        files = super().export_files(model)
        if self.given.images is not None:
            files[PROCESSOR] = json.dumps(write_processor(vars(self.given.images)), indent=2)
        return files


class ImagesAndTexts(Images):
    name, kinds, does = "images-and-texts", ("image-text",), "compares images with texts"  # type: ignore[assignment]

    def predict(self, loaded: Loaded, inputs: Sequence[str], top_k: int = 1) -> Table:
        return Task.predict(self, loaded, inputs)

    def evaluate(self, loaded: Loaded, name: str, track: Track, batch_size: int) -> Report:
        return Task.evaluate(self, loaded, name, track, batch_size)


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
    model: Any, state: eqx.nn.State | None, pixels: jax.Array, images: ImageFormat
) -> jax.Array:
    call, x = batched(model), images(pixels)
    if state is None:
        return call(x)
    return (call(x, state=state) if takes(model, "state") else call(x, state))[0]
