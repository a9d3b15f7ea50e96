"""The names in peft's format for adapters."""

import re

from zoo.models import Family

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Ours: peft's files do not say what a new head's classes are.
HEAD_CONFIG = "head_config.json"
BASE_CONFIG = "zoo_base_config.json"  # the bits that the base had in training
PREFIX = "base_model.model."
TOKENS = "trainable_token_indices"
_ROWS = ".token_adapter.trainable_tokens_delta"  # which holds the rows themselves

# peft names a layer as transformers does in memory, which for these is not as in a checkpoint.
_ATTENTION = {
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
}
_IN_MEMORY = {
    "vit": _ATTENTION
    | {"intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2", "encoder.layer.": "layers."},
    "gpt_neox": {"embed_out": "lm_head"},
    "mixtral": {"block_sparse_moe.": "mlp."},
    "dinov2": _ATTENTION | {"mlp.weights_out": "mlp.down_proj"},
}
# One tensor in a checkpoint, but two layers in memory.
SPLIT_IN_MEMORY = "mlp.weights_in"


def name_in_memory(module: str, family: Family) -> str:
    for stored, renamed in _IN_MEMORY.get(family.model_types[0], {}).items():
        module = module.replace(stored, renamed)
    return module


def lora_names(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def table_lora_names(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_embedding_A", f"{PREFIX}{module}.lora_embedding_B"


def module_of(name: str) -> str | None:
    """The layer that a tensor adapts, if it is one of LoRA's."""
    found = re.fullmatch(rf"{re.escape(PREFIX)}(.+)\.lora_([AB]\.weight|embedding_[AB])", name)
    return found[1] if found else None


def replaced_by(name: str) -> str | None:
    """The base's tensor that this one replaces, if it does. peft wraps the layers that it saves."""
    if module_of(name) or table_of(name) or ".original_module." in name:
        return None
    return re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", name.removeprefix(PREFIX))


def rows_name(module: str) -> str:
    return PREFIX + module + _ROWS


def table_of(name: str) -> str | None:
    """The table whose trained rows a tensor holds, if it does."""
    return name.removeprefix(PREFIX).removesuffix(_ROWS) if name.endswith(_ROWS) else None


def is_classifier(name: str) -> bool:
    """peft stores these modules whole, whether or not they were trained."""
    return name.partition(".")[0].endswith("classifier")
