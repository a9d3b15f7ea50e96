"""The names in peft's format for adapters."""

import re

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Ours: peft's files do not say what a new head's classes are.
HEAD_CONFIG = "head_config.json"
PREFIX = "base_model.model."


def lora_names(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def module_of(name: str) -> str | None:
    """The layer that a tensor adapts, if it is one of LoRA's."""
    found = re.fullmatch(rf"{re.escape(PREFIX)}(.+)\.lora_[AB]\.weight", name)
    return found[1] if found else None


def is_classifier(name: str) -> bool:
    """peft stores these modules whole, whether or not they were trained."""
    return name.partition(".")[0].endswith("classifier")
