"""Importing a LoRA adapter in peft's format."""

import collections
import dataclasses
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from zoo._base import (
    ADAPTER_CONFIG,
    Repository,
    UsageError,
    check_count,
    check_number,
    first_few,
    interpreting,
    scratch,
)
from zoo._pretrained import peft_format
from zoo._pretrained.counts import check_counts
from zoo._pretrained.files import read_tensor, shapes_in
from zoo._pretrained.settings import CONFIG, Settings
from zoo._pretrained.table import Entry, entries
from zoo._pretrained.tensors import Tensors
from zoo._pretrained.wrapping import in_text_model
from zoo._sharding import parts_of, path_name
from zoo.lora import Adapted, AdaptedTokens
from zoo.models import Family, read_labels
from zoo.nn import AbstractVocabulary, Linear, check_bits, dequantize

# Settings that make an adapter compute something other than `scale * B @ A`.
_OTHER_METHODS = (
    r"use_(dora|qalora|bdlora)|lora_bias|layer_replication|"
    r"alora_invocation_tokens|(arrow|monteclora|velora|kasa)_config"
)
_KNOWN = (
    r"peft_\w+|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|r|bias|"
    r"lora_(alpha|dropout)|(target|exclude)_modules|modules_to_save|layers_\w+|fan_in_fan_out|"
    r"use_rslora|(rank|alpha)_pattern|init_lora_weights|megatron_\w+|qalora_group_size|"
    r"(eva|runtime)_config|ensure_weight_tying|trainable_token_indices|target_parameters"
)
# Any other way to start, such as PiSSA, also changes the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    """Its LoRA pairs, and the tensors that replace the base's."""

    def __init__(self, repository: Repository):
        self.name, self.stored = repository.name, repository.json(ADAPTER_CONFIG)
        self._check_method()
        self._check_numbers()
        if (file := repository.find(peft_format.ADAPTER_WEIGHTS)) is None:
            raise UsageError(
                f"{self.name} has no {peft_format.ADAPTER_WEIGHTS}. zoo never opens a pickle such "
                "as adapter_model.bin: load that in peft and call save_pretrained."
            )
        self.file, self.shapes = file, shapes_in(file)
        self.modules = {module for name in self.shapes if (module := peft_format.module_of(name))}
        self.replacements = {
            name: replaced for name in self.shapes if (replaced := peft_format.replaced_by(name))
        }
        self.config = repository.json(CONFIG) if repository.find(CONFIG) else {}  # some have one
        has_head = repository.find(peft_format.HEAD_CONFIG) is not None
        self.head = repository.json(peft_format.HEAD_CONFIG) if has_head else None
        check_counts(self.head or {}, f"The {peft_format.HEAD_CONFIG} of {self.name}")
        self.bits = None
        if repository.find(peft_format.BASE_CONFIG):
            self.bits = repository.json(peft_format.BASE_CONFIG)["bits"]
            check_bits(self.bits)

    def _check_method(self) -> None:
        used = {name: value for name, value in self.stored.items() if value}
        refused = [name for name in used if re.fullmatch(_OTHER_METHODS, name)]
        if not all(name.endswith("gate.weight") for name in used.get("target_parameters", ())):
            refused.append("target_parameters")  # which a router's weight is for peft
        if used.get("init_lora_weights", True) not in _PLAIN_STARTS:
            refused.append("init_lora_weights")
        if used.get("peft_type") != "LORA":
            refused = ["peft_type"]
        if refused:
            raise UsageError(
                f"{self.name} has {refused[0]}={used.get(refused[0])!r}, and zoo reads only plain "
                "LoRA. Merge it into its base with peft, and save the result."
            )
        if unknown := [name for name in used if not re.fullmatch(_KNOWN, name)]:
            raise UsageError(
                f"The {ADAPTER_CONFIG} of {self.name} has {first_few(unknown)}, which zoo does not "
                "know, and which may change what the adapter computes. Merge it with peft; or if "
                "that setting is only for training, delete it from the file."
            )

    def _check_numbers(self) -> None:
        where = f"In the {ADAPTER_CONFIG} of {self.name}"
        for name, patterns, check in (
            ("r", "rank_pattern", check_count),
            ("lora_alpha", "alpha_pattern", check_number),
        ):
            check(f"{where}, {name}", self.stored.get(name, 8))
            for pattern, value in (self.stored.get(patterns) or {}).items():
                check(f"{where}, each value in {patterns}", value)
                if not _is_simple(pattern):
                    raise UsageError(
                        f"{where}, {patterns} has {pattern[:80]!r}, which is no regular expression "
                        "or one that could take for ever. Name the layers more plainly."
                    )
        if isinstance(self.stored.get("use_rslora"), str | list | dict):
            raise UsageError(f"{where}, use_rslora must be true or false.")

    def describe_head(self, settings: Settings) -> None:
        """Makes `settings` those of the base with this adapter's head, if it has one."""
        heads = [
            stored
            for stored, name in self.replacements.items()
            if re.fullmatch(r"(classifier|score)(\.out_proj|\.1)?\.weight", name)
        ]
        if not heads:
            return
        count = (*self.shapes[heads[0]], 0)[0]
        check_counts({"num_labels": count}, f"The head of {self.name}")
        fitting = (
            stored
            for stored in (self.config, settings.stored)
            if len(stored.get("id2label") or ()) == count and _classifier_in(stored)
        )
        described: Any = self.head or next(fitting, {"num_labels": count})
        classify = settings.options.get("classify") or self._classifies(settings)
        with interpreting(f"The description of the head of {self.name}"):
            fields = read_labels(described, True) | {"classify": classify}
        settings.replace_head(fields, described.get("problem_type"))

    def _classifies(self, settings: Settings) -> str:
        """Whether the head labels each token, or the whole text. Its tensors are the same."""
        if task := self.stored.get("task_type"):
            return "tokens" if task == "TOKEN_CLS" else "sequence"
        named = (self.stored.get("auto_mapping") or {}).get("base_model_class")
        candidates = ({"architectures": [named or ""]}, self.config, settings.stored)
        if found := next(filter(None, map(_classifier_in, candidates)), None):
            return "tokens" if found.endswith("TokenClassification") else "sequence"
        if settings.family.kind != "encoder":
            return "sequence"
        raise UsageError(
            f"{self.name} has two readings: its head may label a whole text, or each token. Set "
            f'task_type in its {ADAPTER_CONFIG} to "SEQ_CLS" or "TOKEN_CLS".'
        )

    def overlay(self, tensors: Tensors, settings: Settings) -> None:
        """Replaces the base's tensors. As in peft, a tied head may come apart from its table."""
        family = settings.family
        tied = {tensors.short(copy): tensors.short(table) for copy, table in family.tied.items()}
        absent = {copy: table for copy, table in tied.items() if copy not in tensors.found}
        for copy, table in absent.items():
            if table in tensors.found:
                tensors.found[copy], tensors.stored_names[copy] = tensors.found[table], copy
        as_stored = {peft_format.name_in_memory(name, family): name for name in tensors.found}
        names = {name: tensors.short(replaced) for name, replaced in self.replacements.items()}
        tensors.add(self.file, {name: as_stored.get(x, x) for name, x in names.items()})
        changed = set(names.values()) | self._merge_into_tables(tensors, family, as_stored)
        for copy, table in tied.items():
            if {copy, table} <= tensors.found.keys() and changed & {copy, table}:
                has_rows = any(map(peft_format.table_of, self.shapes))
                if family.kind == "decoder" and not has_rows and not tensors.equal(copy, table):
                    settings.stored["tie_word_embeddings"] = False
            elif copy in absent and copy in tensors.found:
                del tensors.found[copy]

    def _merge_into_tables(
        self, tensors: Tensors, family: Family, as_stored: dict[str, str]
    ) -> set[str]:
        """An embedding or an output head takes no adapter here. Gives the tensors' names."""
        from safetensors.numpy import save_file

        merged = {}
        for module in sorted(self.modules):
            name, names = tensors.short(f"{module}.weight"), peft_format.table_lora_names(module)
            name = as_stored.get(name, name)
            is_head = name in map(tensors.short, family.tied)
            if name in tensors.found and (is_head or names[0] in self.shapes):
                weight = tensors.found[name].read().astype(np.float32)
                rows = weight if is_head else weight.T  # peft's pair is that of a linear layer
                pair = self._pair(module, rows.shape, None if is_head else names)
                rows += pair.scale * pair.b @ pair.a
                merged[name] = weight
                self.modules.remove(module)
        if merged:
            file = Path(tempfile.mkdtemp(dir=scratch().name), "merged.safetensors")
            save_file(merged, file)
            tensors.add(file, {name: name for name in merged})
        return set(merged)

    def attach(self, model: Any, family: Family) -> Any:
        """The model with `Adapted` layers, whose own arrays are NumPy's."""
        short = {_short(module, family): module for module in self.modules}
        linears, unplaced = parts_of(model, Linear), set(short)
        adapted: dict[str, Any] = {}
        for entry in entries(eqx.filter_eval_shape(dequantize, model), family):
            layer, _, field = entry.leaf.path.rpartition(".")
            if layer not in linears or field != "weight" or entry.stacked > entry.leaf.stacks:
                continue
            modules = {}
            for at, name in entry.pieces():
                stored = name.removeprefix(family.prefix).removesuffix(".weight")
                for known in {stored, peft_format.name_in_memory(stored, family)} & short.keys():
                    modules[at] = short[known]
                    unplaced.discard(known)
            if modules:
                adapted[layer] = self._adapted(linears[layer], entry, modules)
        if unplaced:
            raise UsageError(
                f"{self.name} adapts {first_few(sorted(unplaced))}, which is no linear layer of "
                f"zoo's {family.model.__name__}. Check its base; or merge it into that with peft."
            )
        adapted |= self._adapted_tables(model, family)
        return jax.tree.map_with_path(
            lambda keys, node: adapted.get(path_name(keys), node),
            model,
            is_leaf=lambda node: isinstance(node, Linear | AbstractVocabulary),
        )

    def _adapted_tables(self, model: Any, family: Family) -> dict[str, Any]:
        tables, adapted = parts_of(model, AbstractVocabulary), {}
        paths = {
            entry.stored.name.removeprefix(family.prefix): entry.leaf.path.removesuffix(".weight")
            for entry in entries(eqx.filter_eval_shape(dequantize, model), family)
        }
        paths |= {peft_format.name_in_memory(name, family): path for name, path in paths.items()}
        for name in self.shapes:
            if (module := peft_format.table_of(name)) is None:
                continue
            table = tables.get(path := paths.get(f"{_short(module, family)}.weight", ""))
            tokens = self._tokens_of(module)
            if (
                table is None
                or self.shapes[name] != (len(tokens), table.weight.shape[1])
                or not all(type(x) is int and 0 <= x < table.vocab_size for x in tokens)
            ):
                raise UsageError(
                    f"{self.name} trains rows of {module} that zoo's {family.model.__name__} does "
                    f"not have as its {peft_format.TOKENS} say. Merge it into its base with peft."
                )
            rows = read_tensor(self.file, name).astype(np.float32)
            change = rows - table.weight[np.array(tokens)]
            adapted[path] = AdaptedTokens(table, change, tokens)
        return adapted

    def _tokens_of(self, module: str) -> tuple[Any, ...]:
        listed = self.stored.get(peft_format.TOKENS)
        if isinstance(listed, dict):
            listed = next((x for end, x in listed.items() if f".{module}".endswith(f".{end}")), ())
        return tuple(listed) if isinstance(listed, list) else ()

    def _adapted(self, layer: Linear, entry: Entry, modules: dict[tuple[int, ...], str]) -> Adapted:
        """A stack's layers share one rank and scale. Zeros stand for what a layer lacks."""
        *stacked, outputs, inputs = entry.leaf.shape
        plain = entry.untransposed()
        pairs = {at: self._pair(module, plain.stored_shape) for at, module in modules.items()}
        rank = max(len(pair.a) for pair in pairs.values())
        scale = collections.Counter(pair.scale for pair in pairs.values()).most_common(1)[0][0] or 1
        a = np.zeros((*stacked, rank, inputs), np.float32)
        b = np.zeros((*stacked, outputs, rank), np.float32)
        for at, pair in pairs.items():
            own = len(pair.a)
            a[at][:own] = pair.a
            b[at][:, :own] = pair.b[entry.stored_rows()] * (pair.scale / scale)
        return Adapted(layer, a, b, scale)  # type: ignore[arg-type]

    def _pair(
        self, module: str, weight_shape: tuple[int, ...], names: tuple[str, str] | None = None
    ) -> "_Pair":
        names = names or peft_format.lora_names(module)
        rank = self._setting(module, "rank_pattern", self.stored.get("r", 8))
        expected = [(rank, weight_shape[1]), (weight_shape[0], rank)]
        if (found := [self.shapes.get(name) for name in names]) != expected:
            raise UsageError(
                f"In {self.name}, the adapter of {module} has shapes {found}, but its rank and its "
                f"base imply {expected}. Is base_model_name_or_path the right one?"
            )
        alpha = self._setting(module, "alpha_pattern", self.stored.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if self.stored.get("use_rslora") else rank)
        a, b = (read_tensor(self.file, name).astype(np.float32) for name in names)
        return _Pair(a, b, scale)

    def _setting(self, module: str, patterns: str, otherwise: Any) -> Any:
        """That of the first pattern which matches the end of the module's name."""
        for pattern, value in (self.stored.get(patterns) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", x) for x in (module, f"{module}.weight")):
                return value
        return otherwise


@dataclasses.dataclass
class _Pair:
    a: np.ndarray
    b: np.ndarray
    scale: float


def _short(module: str, family: Family) -> str:
    """peft may have had the text model alone, or with its towers."""
    return ((family.wrapped_in and in_text_model(module)) or module).removeprefix(family.prefix)


def _classifier_in(config: dict[str, Any]) -> str | None:
    named = config.get("architectures") or ()
    return next((name for name in named if name.endswith("Classification")), None)


def _is_simple(pattern: str) -> bool:
    """Matching takes long only with repeats of groups, or with many repeats or choices."""
    try:
        re.compile(rf"(.*\.)?({pattern})")
    except (re.error, RecursionError, OverflowError):
        return False
    plain = re.sub(r"\\.", "x", pattern)
    repeats, choices = (len(re.findall(signs, plain)) for signs in ("[*+{]", "[?(]"))
    return not re.search(r"\)[*+{]", plain) and repeats <= 3 and choices <= 6
