"""What a family tells zoo about its model and its Hugging Face form."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from zoo._base import UsageError, check_count

Kind = Literal["decoder", "encoder", "seq2seq", "speech", "image", "image-text"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredWeight:
    """Where a weight lies in a checkpoint, if a name alone does not say.

    Args:
        name: the tensor's. Each `{}` stands for one of the weight's leading axes, such as a
            stack's layers or a mixture's experts.
        transposed: whether a matrix is stored as `(in, out)`.
        parts: the relative sizes of the weights that the tensor fuses along their first
            dimension. For Phi-3's queries, keys and values: `(heads, kv_heads, kv_heads)`.
        part: which of `parts` this weight is.
        interleave: how often the parts take turns. For GPT-NeoX's: the number of heads.
        leading: how many dimensions of size 1 precede the weight's own.
        first: the number of the first layer, if not 0.
        step: between the numbers of a stack's layers, where they take turns with others.
        kept: how many further leading axes of the weight the tensor has too, such as all of a
            mixture's experts. The other fields describe what comes after those.
    """

    name: str
    transposed: bool = False
    parts: tuple[int, ...] = (1,)
    part: int = 0
    interleave: int = 1
    leading: int = 0
    first: int = 0
    step: int = 1
    kept: int = 0

    def __post_init__(self) -> None:
        check_count("interleave", self.interleave)
        if not 0 <= self.part < len(self.parts):
            raise UsageError(
                f"{self.name} has part={self.part}, but parts={self.parts}. List the relative size "
                "of every fused weight in parts, as in parts=(1, 1, 1)."
            )


def _no_constants(names: Sequence[str]) -> Mapping[str, np.ndarray]:
    return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A model class with its Hugging Face form. `register_family` makes it known to zoo.

    Args:
        model: the class. It is built as `model(config, key=key)`, and keeps `config`, a frozen
            dataclass, as a static field of that name.
        model_types: the values of `model_type` in the `config.json` files that it reads.
        read_config: from the contents of `config.json` to the config. Its second argument is the
            set of the tensors' names without `prefix`, or None before those are known. It raises
            `UsageError` for a setting that the model does not implement.
        write_config: from the config to the contents of `config.json`, with `model_type`.
        names: from the config to a table that drives both import and export. A key is the path of
            a weight, or of a layer whose `weight` and `bias` keep those names. A value is the name
            in a checkpoint, or a `StoredWeight`.
        kind: a "decoder" maps tokens to the logits of the next ones. An "encoder" maps tokens, and
            an "image" model one image, to anything else. A "seq2seq" or "speech" model is an
            `AbstractEncoderDecoder`, of tokens or a spectrogram. An "image-text" one takes both.
        example: from a number `n` to a tiny config in which `n` divides all that a mesh could
            split: heads, widths, layers and experts. `zoo.testing` draws its models from this.
        prefix: the start of the tensors' names, which some checkpoints leave out.
        tied: maps the name of a tensor that a checkpoint may hold, though the model has no weight
            for it, to the name of the one that it repeats.
        renamed: maps the ends of names in older checkpoints to those in `names`.
        ignored: a regular expression for the tensors that are constants, not weights.
        dropped: one for the weights of a head that the model lacks. They give a warning.
        other_settings: a regular expression for the keys of `config.json` that `write_config`
            does not write, but that `read_config` checks or that change nothing. If it is given,
            any further key gives a warning.
        constants: from the names of an export's tensors to further ones that it must hold.
        optional: a regular expression for the tensors that are zeros if a checkpoint lacks them.
        in_float32: patterns, as in `zoo.annotate`, of the weights that are never read in half
            precision.
        checkpoints: for each model type, the name of one on the hub, which `zoo models` shows.
        carried: a regular expression for the tensors that the model does not use, but that an
            export copies from the checkpoint that it was read from.
        wrapped_in: maps the model types that hold such a model as their `text_config`, beside
            towers for images or sound, to the model type of a `text_config` that names none.
    """

    model: type
    model_types: tuple[str, ...]
    read_config: Callable[[Mapping[str, Any], set[str] | None], Any]
    write_config: Callable[[Any], dict[str, Any]]
    names: Callable[[Any], Mapping[str, str | StoredWeight]]
    kind: Kind = "decoder"
    example: Callable[[int], Any] | None = None
    prefix: str = ""
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict)
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ignored: str = "(?!)"
    dropped: str = "(?!)"
    other_settings: str | None = None
    constants: Callable[[Sequence[str]], Mapping[str, np.ndarray]] = _no_constants
    optional: str = "(?!)"
    in_float32: tuple[str, ...] = ()
    checkpoints: Mapping[str, str] = dataclasses.field(default_factory=dict)
    carried: str = "(?!)"
    wrapped_in: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.model_types, str) or not self.model_types:
            raise UsageError(
                f'model_types must be a tuple of names, such as ("llama",), but is '
                f"{self.model_types!r}."
            )
        if self.kind not in get_args(Kind):
            raise UsageError(f"kind is {self.kind!r}. Choose from {', '.join(get_args(Kind))}.")
