"""Recipes: what they are, and finding them by name or file."""

import dataclasses
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from zoo._analysis import StepReport
from zoo._base import UsageError
from zoo._pretrained import from_pretrained
from zoo._runs.reference import reference_fields
from zoo._sharding import Split, annotate, init_from, mesh_from, mesh_of
from zoo._tasks import Given, Task, task_for
from zoo._train import Callback, Report, Trainer
from zoo.data import Batches, EmbeddingFormat, ImageFormat, SoundFormat, TextFormat, Tokenizer
from zoo.models import Kind, family_of
from zoo.nn import with_remat


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that a run needs but the mesh.

    Args:
        make_model: from a key to a model, or to a model and its `eqx.nn.State`.
        loss_fn: as in `Trainer`.
        optimizer: any optax optimizer.
        batches: to train on.
        eval_batches: to evaluate on.
        seed: of the initial weights and of the steps' randomness.
        steps: as in `Trainer.fit`.
        eval_every: as in `Trainer.fit`.
        checkpoint_every: as in `Trainer.fit`.
        checkpoint_seconds: as in `Trainer.fit`.
        accumulation_steps: as in `Trainer`.
        compute_dtype: as in `Trainer`.
        split_optimizer: as in `Trainer`.
        trainable: from the model to the `Trainer`'s filter; or patterns of paths.
        ema: as in `Trainer`.
        reference: from the initial model and a batch to further fields, with a row for each
            example. They are computed once, kept with the run, and added to every batch.
        pretrained: a checkpoint, which `make_model` then gets as its second argument.
        pretrained_kinds: the kinds of family that it may be of, such as "decoder"; by default any.
        pretrained_options: for `from_pretrained`.
        bits: 8 or 4, to read it quantised.
        images: how images are prepared, kept with the run for `zoo predict`. That calls
            `model(image)`, or `model(image, state)`.
        classes: the names of the labels, likewise.
        tokenizer: kept with the run for `zoo generate`.
        texts: which columns a text classifier reads, kept with the run for `zoo predict`.
        sound: how sound is read, likewise.
        embeddings: how a text becomes a vector, kept with the run for `zoo embed`.
        callbacks: as in `Trainer.fit`.
        learning_rate: the optimizer's number or schedule, to show in TensorBoard.
        score: rates each report, and the checkpoint with the highest is kept. By default it is
            `eval_accuracy`, or without one, minus `eval_loss`.
    """

    make_model: Callable[..., Any]
    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    batches: Iterable[PyTree]
    eval_batches: Iterable[PyTree] | None = None
    _: dataclasses.KW_ONLY
    seed: int = 0
    steps: int | None = None
    eval_every: int | None = None
    checkpoint_every: int | None = None
    checkpoint_seconds: float | None = 300
    accumulation_steps: int = 1
    compute_dtype: Any = None
    trainable: Callable[[Any], PyTree] | str | Sequence[str] | None = None
    pretrained: str | None = None
    pretrained_options: Mapping[str, Any] | None = None
    images: ImageFormat | None = None
    classes: Sequence[str] | None = None
    tokenizer: Tokenizer | None = None
    texts: TextFormat | None = None
    callbacks: Sequence[Callback] = ()
    learning_rate: float | optax.Schedule | None = None
    score: Callable[[Report], float] | None = None
    pretrained_kinds: Sequence[Kind] | None = None
    split_optimizer: bool = False
    bits: int | None = None
    ema: float | None = None
    reference: Callable[[Any, Any], Mapping[str, Any]] | None = None
    sound: SoundFormat | None = None
    embeddings: EmbeddingFormat | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and self.pretrained is None:
            raise UsageError("--bits is for a checkpoint's weights. Add --pretrained.")


def loading_options(recipe: Recipe) -> dict[str, Any]:
    """For `from_pretrained`."""
    return {**({"bits": recipe.bits} if recipe.bits else {}), **(recipe.pretrained_options or {})}


def task_of(recipe: Recipe, model: PyTree) -> Task:
    source = recipe.batches.source if isinstance(recipe.batches, Batches) else None
    given = Given(
        recipe.images,
        recipe.texts,
        recipe.classes,
        recipe.tokenizer,
        source,
        recipe.sound,
        recipe.embeddings,
    )
    return task_for(given, model)(given)


def trainer_options(recipe: Recipe, model: PyTree) -> dict[str, Any]:
    chosen = recipe.trainable
    return {
        "accumulation_steps": recipe.accumulation_steps,
        "split_optimizer": recipe.split_optimizer,
        "compute_dtype": recipe.compute_dtype,
        "trainable": chosen(model) if callable(chosen) else chosen or eqx.is_inexact_array,
    }


def trainer_for(recipe: Recipe, mesh: Mesh, model: PyTree, **options: Any) -> Trainer:
    options |= trainer_options(recipe, model)
    return Trainer(recipe.loss_fn, recipe.optimizer, mesh, ema=recipe.ema, **options)


def keys_for(recipe: Recipe) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """For the weights, and for training."""
    model_key, train_key = jax.random.split(jax.random.key(recipe.seed))
    return model_key, train_key


def with_state(made: Any) -> tuple[PyTree, PyTree]:
    stateful = isinstance(made, tuple) and len(made) == 2 and isinstance(made[1], eqx.nn.State)
    return made if stateful else (made, None)


def with_splits(recipe: Recipe, splits: Mapping[str, Split]) -> Recipe:
    return _with_changed_model(recipe, lambda model: annotate(model, splits))


def as_planned(recipe: Recipe, report: StepReport) -> Recipe:
    """With all that `plan` has chosen but the mesh."""
    if report.remat_added:
        remat: Any = report.remat
        recipe = _with_changed_model(recipe, lambda model: with_remat(model, remat))
    recipe = with_splits(recipe, report.inferred) if report.inferred else recipe
    return dataclasses.replace(
        recipe, accumulation_steps=report.accumulation_steps, split_optimizer=report.split_optimizer
    )


def _with_changed_model(recipe: Recipe, change: Callable[[PyTree], PyTree]) -> Recipe:
    def make_model(*arguments: Any) -> Any:
        model, state = with_state(recipe.make_model(*arguments))
        return change(model) if state is None else (change(model), state)

    return dataclasses.replace(recipe, make_model=make_model)


def model_for(recipe: Recipe, mesh: Mesh, pretrained: Any = None) -> tuple[PyTree, PyTree]:
    """The initial model and its state, born sharded. `pretrained` is donated, or else is read."""
    if pretrained is None and recipe.pretrained is not None:
        pretrained = from_pretrained(recipe.pretrained, mesh, **loading_options(recipe))
    family, kinds = family_of(pretrained), recipe.pretrained_kinds
    if family is not None and kinds is not None and family.kind not in kinds:
        raise UsageError(
            f"--pretrained must be of the kind {' or '.join(kinds)}, but a {family.model.__name__} "
            f"is of the kind {family.kind}. `zoo models` lists them."
        )
    given = [] if pretrained is None else [pretrained]
    return with_state(init_from(recipe.make_model, mesh, keys_for(recipe)[0], *given))


def abstract_model(recipe: Recipe) -> tuple[PyTree, PyTree]:
    """`model_for` as shapes. Of a checkpoint, it reads only the config."""
    return eqx.filter_eval_shape(lambda: model_for(recipe, mesh_from({})))


def abstract_step(recipe: Recipe, mesh: Mesh) -> dict[str, Any]:
    """The arguments that `explain` and `plan` need."""
    model, model_state = abstract_model(recipe)
    trainer, batch = trainer_for(recipe, mesh, model), first_batch(recipe, model)
    return {"trainer": trainer, "model": model, "batch": batch, "model_state": model_state}


def first_batch(recipe: Recipe, model: PyTree) -> PyTree:
    """With the fields of any `reference`. For a model that is only shapes, those are zeros."""
    if (batch := next(iter(recipe.batches), None)) is None:
        raise UsageError("The recipe's batches are empty. Check its data and its number of epochs.")
    if recipe.reference is None:
        return batch
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(model)):
        shapes = eqx.filter_eval_shape(recipe.reference, eqx.nn.inference_mode(model), batch)
        return batch | {name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()}
    return batch | reference_fields(
        recipe.reference, model, batch, mesh_of(model), recipe.compute_dtype
    )


def recipe_names() -> list[str]:
    folder = Path(__file__).parent.parent / "recipes"
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules([str(folder)]))


def is_shipped(name: str) -> bool:
    return name.replace("_", "-") in recipe_names()


def import_file(name: str) -> ModuleType | None:
    """Runs a Python file as `python file.py` would find its imports. None if there is none."""
    path = Path(name).resolve()
    spec = importlib.util.spec_from_file_location(f"zoo_recipe_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        return None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module


def load_recipe(name: str) -> ModuleType:
    """A recipe of ours by name, or the user's own file."""
    if is_shipped(name):
        return importlib.import_module(f"zoo.recipes.{name.replace('-', '_')}")
    if (module := import_file(name)) is None:
        raise UsageError(
            f"{name} is neither a recipe ({', '.join(recipe_names())}) nor an existing .py file."
        )
    return checked_recipe(module, name)


def checked_recipe(module: ModuleType, name: str) -> ModuleType:
    if not dataclasses.is_dataclass(vars(module).get("Config")) or "build" not in vars(module):
        raise UsageError(
            f"{name} must define a dataclass Config and a function build(config) -> zoo.Recipe."
        )
    return module


def build_recipe(module: ModuleType, config: Any) -> Recipe:
    recipe = module.build(config)
    if not isinstance(recipe, Recipe):
        raise UsageError(f"build must return a zoo.Recipe, but returned {type(recipe).__name__}.")
    return recipe
