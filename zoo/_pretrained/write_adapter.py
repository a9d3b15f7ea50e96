"""Exporting LoRA adapters in peft's format."""

import collections
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo import lora
from zoo._base import ADAPTER_CONFIG, Repository, UsageError, warn
from zoo._pretrained import peft_format
from zoo._pretrained.settings import CONFIG, settings_files
from zoo._pretrained.table import Entry, entries, stored_tensors
from zoo._pretrained.tensors import Tensors
from zoo._pretrained.wrapping import IN_MEMORY
from zoo._sharding import parts_of, path_name, to_host
from zoo.models import Extras, Family, Layout
from zoo.nn import bits_of, dequantize

_TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
}


class _Part(NamedTuple):
    """The adapter of one of the weights that a stored tensor holds."""

    entry: Entry
    a: np.ndarray
    b: np.ndarray
    scale: float


def adapter_files(
    model: Any, family: Family, base: Any
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors, and the contents of the JSON files by name."""
    repository = base_of(model, base)
    bits, model = bits_of(model), dequantize(model)
    tables = parts_of(model, lora.AdaptedTokens)
    plain, adapted = _without_adapters(_without_tokens(model), family)
    table = entries(plain, family)
    whole = _new_tensors(table, Tensors(repository), repository.name, bits is not None)
    wrapper = Extras.of(model.config).layout.wrapper
    layout = Layout(prefixes=IN_MEMORY if wrapper else None)

    def in_memory(name: str) -> str:
        return layout.stored_name(peft_format.name_in_memory(name, family))

    whole = {in_memory(name): tensor for name, tensor in whole.items()}
    tensors = {peft_format.PREFIX + name: tensor for name, tensor in whole.items()}
    ranks, alphas = {}, {}
    for stored, parts in _parts_by_module(table, adapted).items():
        module = in_memory(stored)
        a, b = _fused(parts)
        tensors |= zip(peft_format.lora_names(module), (a, b), strict=True)
        ranks[module], alphas[module] = len(a), parts[0].scale * len(a)
    described = settings_files(family, model.config)[CONFIG]
    name, revision = repository.pinned(CONFIG)
    by_path = {entry.leaf.path: entry for entry in table}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        **_task(family, ((wrapper or described).get("architectures") or [""])[0]),
        "base_model_name_or_path": name,
        "revision": revision,
        "target_modules": sorted(ranks),
        **_with_exceptions(ranks, "r", "rank_pattern"),
        **_with_exceptions(alphas, "lora_alpha", "alpha_pattern"),
        "fan_in_fan_out": any(by_path[f"{path}.weight"].stored.transposed for path in adapted),
        "modules_to_save": sorted(set(map(_module_to_save, whole))) or None,
        "inference_mode": True,
    }
    for path, layer in tables.items():
        stored = by_path[f"{path}.weight"].stored.name.removesuffix(".weight")
        module = in_memory(stored)
        config.setdefault(peft_format.TOKENS, {})[module] = list(layer.tokens)
        rows = to_host(layer.base.weight[np.array(layer.tokens)] + layer.change)
        tensors[peft_format.rows_name(module)] = rows
    files = {ADAPTER_CONFIG: config}
    if "id2label" in described:
        kept = described.keys() & {"id2label", "label2id", "problem_type"}
        files[peft_format.HEAD_CONFIG] = {key: described[key] for key in sorted(kept)}
    if bits is not None:
        files[peft_format.BASE_CONFIG] = {"bits": bits}
        warn(
            f"This adapter was trained on {name} in {bits} bits, and zoo loads it so. peft puts it "
            "on the unrounded weights, which give other outputs. For the same, export it whole.",
            stacklevel=4,
        )
    return tensors, files


def base_of(model: Any, base: Any) -> Repository:
    if base is not None:
        return Repository(base)
    if (origin := vars(model.config).get("origin")) is None:
        raise UsageError("An adapter names the checkpoint that it belongs to. Give that as base=.")
    return Repository(*origin)


def _without_tokens(model: Any) -> Any:
    def is_adapted(node: Any) -> bool:
        return isinstance(node, lora.AdaptedTokens)

    return jax.tree.map(lambda x: x.base if is_adapted(x) else x, model, is_leaf=is_adapted)


def _without_adapters(model: Any, family: Family) -> tuple[Any, dict[str, lora.Adapted]]:
    """The model, and its adapters. Those on a layer that is stored whole are merged into it."""
    adapted = parts_of(model, lora.Adapted)

    def replaced(layers: dict[str, Any]) -> Any:
        return jax.tree.map_with_path(
            lambda keys, node: layers.get(path_name(keys), node),
            model,
            is_leaf=lambda node: isinstance(node, lora.Adapted),
        )

    layers = {path: layer.base for path, layer in adapted.items()}
    for entry in entries(replaced(layers), family):
        path = entry.leaf.path.removesuffix(".weight")
        if path in adapted and (_is_of_head(entry) or peft_format.is_classifier(entry.stored.name)):
            layers[path] = lora.merge(adapted.pop(path))
    if not adapted:
        raise UsageError("This model has no adapters. Leave out adapter, to write all of it.")
    return replaced(layers), adapted


def _is_of_head(entry: Entry) -> bool:
    return entry.leaf.path.startswith(("head", "pooler"))


def _new_tensors(
    table: list[Entry], base: Tensors, base_name: str, is_rounded: bool
) -> dict[str, np.ndarray]:
    """Those of the head's modules that the base lacks. All the others must be the base's."""
    of_head = {name for entry in table if _is_of_head(entry) for _, name in entry.pieces()}
    head, new = {}, set()
    for name, tensor in stored_tensors(table):
        short = base.short(name)
        if name in of_head:
            head[name] = tensor
        if short not in base.found:
            same = name not in of_head and not tensor.any()  # an optional one
        else:
            stored = base.found[short].read().astype(tensor.dtype)
            same = np.array_equal(stored, tensor, equal_nan=True)
            if is_rounded and not same and tensor.ndim > 1 and stored.shape == tensor.shape:
                same = name not in of_head and _is_near(stored.astype("f4"), tensor.astype("f4"))
        if name not in of_head and not same:
            raise UsageError(
                f"{name} is not that of {base_name}, and an adapter holds only LoRA's weights and "
                "a head. Name the right base, or write the whole model."
            )
        if not same or peft_format.is_classifier(name):
            new.add(_module_to_save(name))
    return {name: tensor for name, tensor in head.items() if _module_to_save(name) in new}


def _is_near(original: np.ndarray, rounded: np.ndarray) -> bool:
    """Four bits are off by about a twelfth."""
    return bool(np.linalg.norm(rounded - original) <= np.linalg.norm(original) / 6)


def _module_to_save(name: str) -> str:
    return name.partition(".")[0] if peft_format.is_classifier(name) else name.rpartition(".")[0]


def _parts_by_module(table: list[Entry], adapted: dict[str, Any]) -> dict[str, list[_Part]]:
    found = collections.defaultdict(list)
    for entry in table:
        if (layer := adapted.get(entry.leaf.path.removesuffix(".weight"))) is None:
            continue
        name = entry.stored.name
        is_layer = name.endswith(".weight") and peft_format.SPLIT_IN_MEMORY not in name
        if entry.stacked > entry.leaf.stacks or not is_layer:
            raise UsageError(
                f"peft has no layer for the adapter of {entry.leaf.path}. Write the whole model, "
                "or leave that layer without an adapter."
            )
        a, b = to_host((layer.a, layer.b))
        for at, name in entry.pieces():
            found[name.removesuffix(".weight")].append(_Part(entry, a[at], b[at], layer.scale))
    return found


def _fused(parts: list[_Part]) -> tuple[np.ndarray, np.ndarray]:
    """One pair for the whole tensor: each part has its own ranks, and its own rows of B."""
    a = np.concatenate([part.a for part in parts])
    b, start = np.zeros((parts[0].entry.untransposed().stored_shape[0], len(a)), a.dtype), 0
    for part in parts:
        rank = part.b.shape[1]
        b[part.entry.stored_rows(), start : start + rank] = part.b * (part.scale / parts[0].scale)
        start += rank
    return a, b


def _with_exceptions(values: dict[str, Any], name: str, patterns: str) -> dict[str, Any]:
    usual = collections.Counter(values.values()).most_common(1)[0][0]
    # peft knows a router by its weight.
    both = values | {f"{m}.weight": x for m, x in values.items() if m.endswith(".gate")}
    return {name: usual, patterns: {re.escape(m): x for m, x in both.items() if x != usual}}


def _task(family: Family, architecture: str) -> dict[str, Any]:
    """What tells peft which class of transformers to put the adapter on."""
    if family.kind == "seq2seq":
        return {"task_type": "SEQ_2_SEQ_LM"}
    for end, task in _TASKS.items():
        if architecture.endswith(end):
            return {"task_type": task}
    mapping = {"base_model_class": architecture, "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": mapping}
