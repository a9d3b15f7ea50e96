"""Using a trained model: a run directory's, or a Hugging Face checkpoint."""

import contextlib
import dataclasses
import functools
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh

from zoo import lora
from zoo._analysis.explain import abstract_state
from zoo._errors import UsageError
from zoo._generation.generate import generate
from zoo._generation.stream import TextStream
from zoo._pretrained.load import from_pretrained
from zoo._runs.description import model_from
from zoo._runs.directory import RunDirectory, enclosing_run
from zoo._runs.load import load_checkpoint
from zoo._runs.recipe import abstract_model, build_recipe, load_recipe, trainer_for
from zoo._storage import absolute, readable
from zoo._train.precision import cast_weights
from zoo._train.state import TrainState
from zoo.data import ImageFormat, TextFormat, Tokenizer
from zoo.models._registry import family_of


def _own_shapes(run: RunDirectory, mesh: Mesh) -> Any:
    """A model of the user's own, which only its recipe can build; as a TrainState if need be."""
    record = run.record()
    folder = Path(record.get("working_directory") or ".")
    sys.path.append(str(Path(record["recipe"]).parent))  # for the modules beside it
    with contextlib.chdir(folder if folder.is_dir() else "."):
        try:
            module = load_recipe(str(readable(run.path / "recipe.py")))
        except ImportError as error:
            raise UsageError(
                f"{run.path / 'recipe.py'} builds the model, but: {error}. Put what it imports "
                f"into the run directory, or beside {record['recipe']}."
            ) from error
        hints, settings = typing.get_type_hints(module.Config), dict(record["config"])
        for name, value in settings.items():
            kinds = {
                typing.get_origin(h) or h for h in (hints[name], *typing.get_args(hints[name]))
            }
            if value is not None and (
                restored := next((k for k in (tuple, Path) if k in kinds), None)
            ):
                settings[name] = restored(value)
        recipe = build_recipe(module, module.Config(**settings))
        if (base := run.base()) is not None:
            recipe = dataclasses.replace(recipe, pretrained=base.location(run.path))
        model, model_state = abstract_model(recipe)
    if model_state is None and not record.get("averaged"):
        return model
    return abstract_state(trainer_for(recipe, mesh, model)._step, model, model_state)


@dataclasses.dataclass
class Trained:
    """`source` is a run directory, one of its checkpoints, or what `from_pretrained` takes."""

    source: str
    mesh: Mesh
    dtype: Any = None
    best: bool = False  # whether to take a run's best checkpoint, and not its newest

    @functools.cached_property
    def run(self) -> RunDirectory | None:
        return enclosing_run(absolute(self.source))

    @functools.cached_property
    def unmerged(self) -> tuple[Any, eqx.nn.State | None]:
        """The model in inference mode. zoo's own families need no state there."""
        if self.run is None:
            if self.best:
                raise UsageError(
                    f"--best chooses among a run's checkpoints; {self.source} is none."
                )
            return from_pretrained(self.source, self.mesh, self.dtype), None
        record = self.run.record()
        like = model_from(record["model"]) if record["model"] else _own_shapes(self.run, self.mesh)
        model = load_checkpoint(self.source, like, self.mesh, step="best" if self.best else None)
        if isinstance(model, TrainState):
            return model.evaluation_model(), model.model_state
        return eqx.nn.inference_mode(model), None

    @functools.cached_property
    def with_state(self) -> tuple[Any, eqx.nn.State | None]:
        """With any adapters merged."""
        model, state = self.unmerged
        del self.unmerged  # which would keep the adapted weights in memory twice
        model = lora.merge(model)
        return model if self.dtype is None else cast_weights(model, self.dtype), state

    @property
    def model(self) -> Any:
        return self.with_state[0]

    @property
    def kind(self) -> str | None:
        """That of the model's family, if it has one."""
        family = family_of(self.model)
        return None if family is None else family.kind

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
    def texts(self) -> TextFormat | None:
        stored = None if self.run is None else self.run.record().get("texts")
        return None if stored is None else TextFormat(**stored)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_pretrained(self.source if self.run is None else self.run.path)

    def complete(self, prompt: str, write: Callable[[str], Any], seed: int, **options: Any) -> None:
        """Writes the prompt and its continuation, or an encoder-decoder's answer, as it comes."""
        tokenizer, config = self.tokenizer, getattr(self.model, "config", None)
        eos, bos = getattr(config, "eos_id", None), getattr(config, "bos_id", None)
        ids = tokenizer.encode(prompt)
        if not ids and bos is not None:
            ids = [bos]
        if self.kind == "speech":
            raise UsageError(f"{self.source} takes sound, not text. Use zoo predict on a WAV file.")
        shown = [] if self.kind == "seq2seq" else ids
        stream = TextStream(tokenizer, write, shown, eos if isinstance(eos, tuple) else (eos,))
        key = jax.random.key(seed)
        generate(self.model, [ids], eos_id=eos, key=key, callback=stream.add, **options)
        stream.close()
