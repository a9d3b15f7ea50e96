"""Using a trained model: a run directory's, or a Hugging Face checkpoint."""

import dataclasses
import functools
import warnings
from typing import Any

import equinox as eqx
from jax.sharding import Mesh

from zoo import lora
from zoo._base import UsageError, absolute, interpreting, warn
from zoo._kernels import cast_weights, is_half
from zoo._pretrained import cost_of_rounding, from_pretrained
from zoo._runs.description import is_known, model_from
from zoo._runs.directory import RunDirectory, enclosing_run
from zoo._runs.load import load_checkpoint
from zoo._runs.own_model import own_shapes
from zoo._sharding import parts_of
from zoo._tasks import Embeddings, Given, Loaded, Task, given_in, task_for, task_named
from zoo._train import TrainState
from zoo.data import Tokenizer, reading_of_format
from zoo.models import family_of
from zoo.nn import bits_of, dequantize, quantize


@dataclasses.dataclass
class Trained:
    """`source` is a run directory, one of its checkpoints, or what `from_pretrained` takes."""

    source: str
    mesh: Mesh
    dtype: Any = None
    best: bool = False  # whether to take a run's best checkpoint, and not its newest
    trust_code: bool = False  # whether to run a recipe.py that this user may not have written
    read_special_tokens: bool = False
    bits: int | None = None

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
            return from_pretrained(self.source, self.mesh, self.dtype, bits=self.bits), None
        record = self.run.record()
        described, has_recipe = record["model"], (self.run.path / "recipe.py").is_file()
        if described and (is_known(described) or not has_recipe):
            like = model_from(described, str(self.run.path / "run.json"))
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
        """With any adapters merged, unless few bits would then round them away."""
        model, state = self.unmerged
        del self.unmerged  # which would keep the adapted weights in memory twice
        model = quantize(model, self.bits) if self.bits else model
        if not is_half(self.dtype):
            model = model if bits_of(model) else lora.merge(model)
        elif parts_of(model, lora.ADAPTERS):
            adapters, base = eqx.partition(model, lora.trainable(model))
            return eqx.combine(adapters, cast_weights(base, self.dtype)), state
        elif self.run is not None and (cost := self.cost_of_rounding(model, self.dtype)):
            warn(cost, stacklevel=1)
        return model if self.dtype is None else cast_weights(model, self.dtype), state

    def cost_of_rounding(self, model: Any, dtype: Any) -> str | None:
        """What that does to a run's fine-tuning, if it is one."""
        if self.run is None or (base := self.run.base()) is None:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):  # they were given when the run began
                before = base.load(self.run.path, self.mesh)
        except UsageError:
            return f"In {dtype}, small changes to the base's weights are lost. float32 keeps them."
        return cost_of_rounding(lora.merge(model), dequantize(before), dtype)

    @property
    def model(self) -> Any:
        return self.with_state[0]

    @property
    def loaded(self) -> Loaded:
        if self.run is None:
            return Loaded(self.source, *self.with_state, self.mesh)
        base = self.run.base()
        initial = None if base is None else functools.partial(base.load, self.run.path, self.mesh)
        return Loaded(
            self.source, *self.with_state, self.mesh, self.run.record()["config"], initial
        )

    @property
    def embedder(self) -> Embeddings:
        """Any checkpoint of text can give vectors, and so can a run that was trained to."""
        family = family_of(self.model)
        if self.run is None and family is not None and family.kind in Embeddings.kinds:
            return Embeddings.of_checkpoint(self.source, self.model, self.read_special_tokens)
        if not isinstance(self.task, Embeddings):
            self.task.refuse(
                self.loaded, "zoo embed takes a text model, or a run of zoo train embed"
            )
        return self.task

    @functools.cached_property
    def task(self) -> Task:
        if self.run is None:
            cls = task_for(Given(), self.model)
            return cls.of_checkpoint(self.source, self.model, self.read_special_tokens)
        record, given = self.run.record(), self._given(self.run, self.read_special_tokens)
        cls = task_named(record["task"]) if record["task"] else task_for(given, self.model)
        if cls.reads_special_tokens(record) and not self.read_special_tokens:
            given = self._given(self.run, True)
        return cls(given)

    @staticmethod
    def _given(run: RunDirectory, read_special_tokens: bool) -> Given:
        tokenizer = None
        if (run.path / "tokenizer.json").exists():
            with reading_of_format(run.record()["format"]):
                tokenizer = Tokenizer.from_pretrained(
                    run.path, read_special_tokens=read_special_tokens
                )
        with interpreting(str(run.path / "run.json")):
            return given_in(run.record(), tokenizer)
