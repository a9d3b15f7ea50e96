"""Using a trained model: a run directory's, or a Hugging Face checkpoint."""

import contextlib
import dataclasses
import functools
import json
import sys
import typing
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh

from zoo import lora
from zoo._checkpoint.load import load_checkpoint
from zoo._errors import UsageError
from zoo._generation import generate
from zoo._pretrained.load import from_pretrained
from zoo._pretrained.save import save_pretrained
from zoo._runs.description import model_from
from zoo._runs.directory import RunDirectory
from zoo._runs.recipe import abstract_model, build_recipe, load_recipe
from zoo._train.step import cast_weights
from zoo.data import ImageFormat, Tokenizer
from zoo.models import ViT
from zoo.models._vit import at_size
from zoo.nn import BatchNorm


def _own_model(run: RunDirectory) -> Any:
    """The shapes of a model of the user's own, which only its recipe can build."""
    record = run.record()
    folder = Path(record.get("working_directory") or ".")
    sys.path.append(str(Path(record["recipe"]).parent))  # for the modules beside it
    with contextlib.chdir(folder if folder.is_dir() else "."):
        module = load_recipe(str(run.path / "recipe.py"))
        hints, settings = typing.get_type_hints(module.Config), dict(record["config"])
        for name, value in settings.items():
            kinds = {
                typing.get_origin(h) or h for h in (hints[name], *typing.get_args(hints[name]))
            }
            if value is not None and (
                restored := next((k for k in (tuple, Path) if k in kinds), None)
            ):
                settings[name] = restored(value)
        model, model_state = abstract_model(build_recipe(module, module.Config(**settings)))
    stateful = jax.tree.leaves(
        model, is_leaf=lambda x: isinstance(x, BatchNorm | eqx.nn.StateIndex)
    )
    if model_state is not None and any(isinstance(x, eqx.nn.StateIndex) for x in stateful):
        raise UsageError(
            f"The model of {run.path} needs its eqx.nn.State. Load that with "
            "zoo.load_checkpoint, and call the model from Python."
        )
    return model


@dataclasses.dataclass
class Trained:
    """`source` is a run directory, one of its checkpoints, or what `from_pretrained` takes."""

    source: str
    mesh: Mesh
    dtype: Any = None

    @functools.cached_property
    def run(self) -> RunDirectory | None:
        path = Path(self.source).resolve()
        inside = path.parents[:2] if path.name.isdecimal() or path.name == "checkpoints" else ()
        return next((run for run in map(RunDirectory, (path, *inside)) if run.is_run), None)

    @functools.cached_property
    def model(self) -> Any:
        if self.run is None:
            return from_pretrained(self.source, self.mesh, self.dtype)
        record = self.run.record()
        like = model_from(record["model"]) if record["model"] else _own_model(self.run)
        model = lora.merge(eqx.nn.inference_mode(load_checkpoint(self.source, like, self.mesh)))
        return model if self.dtype is None else cast_weights(model, self.dtype)

    @property
    def classes(self) -> tuple[str, ...] | None:
        if self.run is None:
            return getattr(self.model.config, "labels", None)
        return self.run.record()["classes"]

    @property
    def images(self) -> ImageFormat:
        if self.run is None:
            return ImageFormat.from_pretrained(self.source)
        if (stored := self.run.record()["images"]) is None:
            raise UsageError(f"{self.source} is not a run on images: its Recipe set no `images`.")
        return ImageFormat(**stored | {name: tuple(stored[name]) for name in ("mean", "std")})

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_pretrained(self.source if self.run is None else self.run.path)

    def complete(self, prompt: str, seed: int, **options: Any) -> str:
        """The prompt and its continuation."""
        tokenizer, config = self.tokenizer, getattr(self.model, "config", None)
        eos, bos = getattr(config, "eos_id", None), getattr(config, "bos_id", None)
        ids = tokenizer.encode(prompt) or [bos or 0] * (bos is not None)
        new = generate(self.model, [ids], eos_id=eos, key=jax.random.key(seed), **options)[
            0
        ].tolist()
        stops = eos if isinstance(eos, tuple) else (eos,)
        end = next((i for i, token in enumerate(new) if token in stops), len(new))
        return tokenizer.decode(ids + new[:end])

    def export(self, directory: Path) -> None:
        """Writes the run's model in Hugging Face's format, with what prepares its input."""
        if self.run is None:
            raise UsageError(f"{self.source} is not a run directory: it has no run.json.")
        if directory.exists() and any(directory.iterdir()):
            raise UsageError(f"{directory} is not empty, and nothing is overwritten.")
        sized = isinstance(self.model, ViT) and self.run.record()["images"] is not None
        save_pretrained(at_size(self.model, self.images.height) if sized else self.model, directory)
        if (self.run.path / "tokenizer.json").exists():
            (directory / "tokenizer.json").write_text(self.tokenizer.definition, "utf-8")
            settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
            (directory / "tokenizer_config.json").write_text(json.dumps(settings))
        if self.run.record()["images"] is not None:
            images = self.images
            mean, std = ((values * 3)[: images.channels] for values in (images.mean, images.std))
            settings = {"image_processor_type": "ViTImageProcessor", "image_mean": mean}
            settings |= {"image_std": std, "size": {"height": images.height, "width": images.width}}
            (directory / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))
