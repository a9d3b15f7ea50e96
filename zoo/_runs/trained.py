"""Using a trained model: a run directory's, or a Hugging Face checkpoint."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh

from zoo import lora
from zoo._errors import UsageError, interpreting
from zoo._generation.generate import generate
from zoo._generation.stream import TextStream
from zoo._pretrained.load import from_pretrained
from zoo._runs.description import model_from
from zoo._runs.directory import RunDirectory, enclosing_run
from zoo._runs.load import load_checkpoint
from zoo._runs.own_model import own_shapes
from zoo._storage import absolute
from zoo._train.precision import cast_weights
from zoo._train.state import TrainState
from zoo.data import ImageFormat, TextFormat, Tokenizer
from zoo.data._spellings import point_out
from zoo.models._formats.registry import family_of

READING = "zoo_read_special_tokens"  # in the tokenizer_config.json of a classifier's export


@dataclasses.dataclass
class Trained:
    """`source` is a run directory, one of its checkpoints, or what `from_pretrained` takes."""

    source: str
    mesh: Mesh
    dtype: Any = None
    best: bool = False  # whether to take a run's best checkpoint, and not its newest
    trust_code: bool = False  # whether to run a recipe.py that this user may not have written
    read_special_tokens: bool = False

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
        if record["model"]:
            like = model_from(record["model"], str(self.run.path / "run.json"))
        else:
            like = own_shapes(self.run, self.mesh, self.trust_code)
        model = load_checkpoint(self.source, like, self.mesh, step=self._step(self.run))
        if isinstance(model, TrainState):
            return model.evaluation_model(), model.model_state
        return eqx.nn.inference_mode(model), None

    def _step(self, run: RunDirectory) -> Any:
        """Always a definite one, so that no older model stands in for a corrupt one."""
        if self.best:
            return "best"
        is_one_checkpoint = absolute(self.source) not in (run.path, run.checkpoints)
        return None if is_one_checkpoint else run.newest_step or None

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
        with interpreting(str(self.run.path / "run.json")):
            return ImageFormat(**stored | {name: tuple(stored[name]) for name in ("mean", "std")})

    @property
    def texts(self) -> TextFormat | None:
        if self.run is None or (stored := self.run.record()["texts"]) is None:
            return None
        with interpreting(str(self.run.path / "run.json")):
            return TextFormat(**stored)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """A classifier reads special tokens as it was trained to, in its run or in an export."""
        source = self.source if self.run is None else self.run.path
        tokenizer = Tokenizer.from_pretrained(source, read_special_tokens=self.read_special_tokens)
        if self.run is None:
            trained_so = tokenizer.settings.get(READING) is True and self.kind == "encoder"
        else:
            trained_so = self.texts is not None and self.run.record()["read_special_tokens"]
        if trained_so and not self.read_special_tokens:
            return Tokenizer.from_pretrained(source, read_special_tokens=True)
        return tokenizer

    def complete(self, prompt: str, write: Callable[[str], Any], seed: int, **options: Any) -> None:
        """Writes the prompt and its continuation, or an encoder-decoder's answer, as it comes."""
        tokenizer, config = self.tokenizer, getattr(self.model, "config", None)
        eos, bos = getattr(config, "eos_id", None), getattr(config, "bos_id", None)
        ids = tokenizer.encode(prompt)
        if spelled := tokenizer._spellings.first_in(prompt):
            point_out(spelled, "The prompt")
        if not ids and bos is not None:
            ids = [bos]
        if self.kind == "speech":
            raise UsageError(f"{self.source} takes sound, not text. Use zoo predict on a WAV file.")
        shown = [] if self.kind == "seq2seq" else ids
        stream = TextStream(tokenizer, write, shown, eos if isinstance(eos, tuple) else (eos,))
        key = jax.random.key(seed)
        generate(self.model, [ids], eos_id=eos, key=key, callback=stream.add, **options)
        stream.close()
