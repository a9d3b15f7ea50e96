"""What every task has. By itself, it is that of a model whose input zoo knows nothing of."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import equinox as eqx
import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._base import UsageError
from zoo._kernels import tuned_kernels
from zoo._sharding import shard_batch, to_host
from zoo._tasks.measures import Track
from zoo._train import Report
from zoo.data import EmbeddingFormat, ImageFormat, SoundFormat, TextFormat, Tokenizer
from zoo.models import Kind

Table = tuple[list[str], Iterable[Sequence[Any]]]  # a header, and the lines below it


class Given(NamedTuple):
    """What a recipe says of its input, which chooses its task."""

    images: ImageFormat | None = None
    texts: TextFormat | None = None
    classes: Sequence[str] | None = None
    tokenizer: Tokenizer | None = None
    source: Any = None  # of its batches
    sound: SoundFormat | None = None
    embeddings: EmbeddingFormat | None = None


class Loaded(NamedTuple):
    """A trained model, and what its user calls it."""

    name: str
    model: Any
    state: eqx.nn.State | None
    mesh: Mesh
    flags: Mapping[str, Any] = {}  # of its run
    base: Callable[[], Any] | None = None  # gives the model that its run began with

    def run(self, function: Callable[..., PyTree], batch: PyTree, *more: Any) -> PyTree:
        """`function(model, state, batch, *more)` on the mesh, with its result on the host."""
        with jax.set_mesh(self.mesh), tuned_kernels():
            return to_host(function(self.model, self.state, shard_batch(batch, self.mesh), *more))


@dataclasses.dataclass(frozen=True)
class Task:
    """A subclass overrides what it can do. The rest is refused."""

    name: ClassVar[str] = "other"  # in run.json
    kinds: ClassVar[tuple[Kind, ...]] = ()  # of the families that can do it
    does: ClassVar[str] = "has a Recipe that sets neither `images`, `texts` nor `tokenizer`"

    given: Given

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return False

    @classmethod
    def suits(cls, model: Any) -> bool:
        """Whether it may be the task of a model of its kinds, if no recipe has chosen."""
        return True

    @classmethod
    def of_checkpoint(cls, name: str, model: Any, read_special_tokens: bool) -> Self:
        tokenizer = Tokenizer.from_pretrained(name, read_special_tokens=read_special_tokens)
        return cls(Given(tokenizer=tokenizer))

    @classmethod
    def reads_special_tokens(cls, record: Mapping[str, Any]) -> bool:
        """Whether a run's model must be given them as it was in training."""
        return False

    def stored(self) -> dict[str, Any]:
        """Its fields of run.json. `given_in` reads them again."""
        images, texts, classes, tokenizer, _, sound, embeddings = self.given
        return {
            "task": self.name,
            "classes": classes,
            "images": images and dataclasses.asdict(images),
            "texts": texts and dataclasses.asdict(texts),
            "sound": sound and dataclasses.asdict(sound),
            "embeddings": embeddings and dataclasses.asdict(embeddings),
            "read_special_tokens": bool(tokenizer and tokenizer.read_special_tokens),
        }

    def summary(self) -> str | None:
        """What to say before training."""
        return None

    def score(self, report: Report) -> float:
        """Of an evaluation. The checkpoint with the highest is kept."""
        return report.get("eval_accuracy", -report["eval_loss"])

    def predict(self, loaded: Loaded, inputs: Sequence[str]) -> Table:
        """Mistakes are raised before the first line. Further keywords are the command's flags."""
        self.refuse(
            loaded, "zoo predict takes a classifier of images, texts or words, or a Whisper"
        )

    def evaluate(self, loaded: Loaded, name: str, track: Track, batch_size: int) -> Report:
        """On the data of that name. Further keywords are the command's flags."""
        self.refuse(loaded, "zoo eval takes a model of text, of images or of speech")

    def complete(self, loaded: Loaded, prompts: Sequence[str], **options: Any) -> list[str]:
        """What follows each of a batch of prompts."""
        self.refuse(loaded, "zoo generate takes a language model, a T5 or a BART")

    def generate(
        self, loaded: Loaded, prompt: str, write: Callable[[str], Any], **options: Any
    ) -> None:
        self.refuse(loaded, "zoo generate takes a language model, a T5 or a BART")

    def conversation(self, loaded: Loaded, **options: Any) -> Any:
        self.refuse(loaded, "zoo chat takes a language model with a chat template")

    def for_export(self, model: Any) -> Any:
        """The whole model, as other libraries should get it."""
        return model

    def export_files(self, model: Any) -> dict[str, str]:
        """What prepares its input, by the files' names."""
        if self.given.tokenizer is None:
            return {}
        return {
            "tokenizer.json": self.tokenizer.definition,
            "tokenizer_config.json": json.dumps(self.tokenizer_settings(model), indent=2),
        }

    def tokenizer_settings(self, model: Any) -> dict[str, Any]:
        """Some checkpoints leave their special tokens to a class, but the config has them too."""
        added = json.loads(self.tokenizer.definition).get("added_tokens") or []
        ids = {
            f"{kind}_token": getattr(model.config, f"{kind}_id", None)
            for kind in ("bos", "eos", "pad")
        }
        named = {
            name: token["content"] for token in added for name in ids if ids[name] == token["id"]
        }
        settings: dict[str, Any] = named | self.tokenizer.settings
        if "tokenizer_class" not in settings:
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            if "num_token_types" in vars(model.config):  # which that class gives only if asked
                settings.setdefault(
                    "model_input_names", ["input_ids", "token_type_ids", "attention_mask"]
                )
        return settings

    @property
    def tokenizer(self) -> Tokenizer:
        if self.given.tokenizer is None:
            raise UsageError("This run has no tokenizer.json. Give its Recipe a `tokenizer`.")
        return self.given.tokenizer

    def refuse(self, loaded: Loaded, instead: str) -> NoReturn:
        raise UsageError(f"{loaded.name} {self.does}, but {instead}. `zoo models` lists them.")


def given_in(record: Mapping[str, Any], tokenizer: Tokenizer | None) -> Given:
    """From run.json."""
    images, texts = record["images"], record["texts"]
    return Given(
        images and ImageFormat(**images | {name: tuple(images[name]) for name in ("mean", "std")}),
        texts and TextFormat(**texts),
        record["classes"],
        tokenizer,
        sound=record["sound"] and SoundFormat(**record["sound"]),
        embeddings=record["embeddings"] and EmbeddingFormat(**record["embeddings"]),
    )
