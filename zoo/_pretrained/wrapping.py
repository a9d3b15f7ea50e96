"""Text models that a checkpoint wraps, beside towers for images or sound."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from zoo._base import Repository, UsageError
from zoo._pretrained.schemes import check_scheme
from zoo.models import Family, family_for, text_type_in

CONFIG = "config.json"
# From where a wrapped checkpoint may have its text model, to where a plain one has it.
_PLACES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "lm_head.": "lm_head.",
}
IN_MEMORY = {"model.": "model.language_model."}  # in transformers, whatever the files say
_DECIDED_OUTSIDE = ("tie_word_embeddings", "bos_token_id", "eos_token_id")


class Stored(NamedTuple):
    """A config.json, taken apart."""

    config: dict[str, Any]  # of the model itself
    wrapper: dict[str, Any] | None
    quantization: dict[str, Any] | None

    @classmethod
    def of(cls, repository: Repository) -> "Stored":
        config = dict(repository.json(CONFIG))
        if "pretrained_cfg" in config or ("architecture" in config and "model_type" not in config):
            raise UsageError(
                f"{repository.name} is a timm checkpoint, of a {config.get('architecture')}, and "
                "zoo reads those of transformers. `zoo models` names one of each type."
            )
        try:
            stored = _taken_apart(config)
            check_scheme(stored.quantization)
            family_for(stored.config.get("model_type", ""))
        except UsageError as error:
            raise UsageError(f"{repository.name}: {error}") from error
        return stored

    @property
    def family(self) -> Family:
        return family_for(self.config["model_type"])


def _taken_apart(config: dict[str, Any]) -> Stored:
    quantization = config.pop("quantization_config", None)
    if (usual := text_type_in(config.get("model_type"))) is None:
        return Stored(config, None, quantization)
    if not isinstance(inner := config.pop("text_config", None), dict):
        raise UsageError(
            f"config.json has model_type={config['model_type']!r}, but no text_config."
        )
    text = {"model_type": usual, **inner}
    text |= {key: config[key] for key in _DECIDED_OUTSIDE if config.get(key) is not None}
    text.pop("architectures", None)
    if config["model_type"] == "gemma3":  # whose wrapper makes the logits, and does not cap them
        text["final_logit_softcapping"] = None
    return Stored(text, config, text.pop("quantization_config", quantization))


def wrapped(text: Mapping[str, Any], wrapper: Mapping[str, Any]) -> dict[str, Any]:
    """The whole config.json again."""
    outside = {
        key: text.get(key) for key in _DECIDED_OUTSIDE if key in (*wrapper, "tie_word_embeddings")
    }
    inner = {key: x for key, x in text.items() if key != "architectures"}
    kept = {key: x for key, x in wrapper.items() if key not in ("dtype", "torch_dtype")}
    types = {key: text[key] for key in text.keys() & {"torch_dtype"}}
    return kept | outside | types | {"text_config": inner}


def in_text_model(name: str) -> str | None:
    """As a plain checkpoint would call this tensor of a wrapped one; None for a tower's."""
    place = next((place for place in _PLACES if name.startswith(place)), None)
    return None if place is None else _PLACES[place] + name.removeprefix(place)


def text_prefixes(names: Iterable[str]) -> dict[str, str]:
    """For `Layout.prefixes`."""
    if any(name.startswith("language_model.model.") for name in names):
        return {start: f"language_model.{start}" for start in ("model.", "lm_head.")}
    return IN_MEMORY if any(name.startswith("model.language_model.") for name in names) else {}
