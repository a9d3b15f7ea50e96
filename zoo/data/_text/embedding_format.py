"""How a sentence-transformers checkpoint makes one vector of a text."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from zoo._base import (
    Repository,
    UsageError,
    check_count,
    interpreting,
    parse_json,
    read_text,
    takes,
)
from zoo._parallel import batched
from zoo._sharding import BATCH_AXES, ambient_sizes, count_of
from zoo.data._text.packed import PackedTexts
from zoo.data._text.tokenizer import Tokenizer

_MODULES, _POOLING = "modules.json", "1_Pooling/config.json"
_OF_THE_MODEL, _OF_THE_WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
EMBEDDING_FILES = (_MODULES, _POOLING, _OF_THE_MODEL, _OF_THE_WHOLE)
# By their names, the keys that older files have. Several are joined in this order.
_POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_USUAL = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingFormat:
    """How a text becomes one vector. The defaults are for a checkpoint that does not say.

    Args:
        pooling: "mean", "cls", "max", "lasttoken", "weightedmean" or "mean_sqrt_len_tokens". The
            results of several are joined.
        normalise: whether a vector gets the length 1.
        length: longer texts are cut to this many tokens.
        prompts: pairs of a name, such as "query", and what precedes a text of that kind.
        default_prompt: the name of the one for a text of no kind.
        pool_prompt: whether a prompt's tokens are pooled too.
        lower_case: whether a text is put into that first.
        size: if given, only so many of a vector's first numbers are kept.
        similarity: how sentence-transformers compares two vectors.
    """

    pooling: tuple[str, ...] = ("mean",)
    normalise: bool = False
    length: int = 512
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str | None = None
    pool_prompt: bool = True
    lower_case: bool = False
    size: int | None = None
    similarity: str = "cosine"

    def __post_init__(self) -> None:
        pooling = [self.pooling] if isinstance(self.pooling, str) else self.pooling
        object.__setattr__(self, "pooling", tuple(pooling))
        object.__setattr__(self, "prompts", tuple(dict(self.prompts).items()))
        check_count("length", self.length)
        check_count("size", 1 if self.size is None else self.size)
        if not pooling or not set(pooling) <= _POOLINGS.keys():
            raise UsageError(f"The pooling is {self.pooling}. Choose from {', '.join(_POOLINGS)}.")

    @classmethod
    def from_pretrained(
        cls, name_or_dir: str | os.PathLike[str], max_length: int | None = None
    ) -> Self:
        """As a checkpoint's files say. A step that zoo lacks, such as `Dense`, is refused.

        Args:
            name_or_dir: a name on the hub, or a folder.
            max_length: the model's limit.
        """
        files = Repository(name_or_dir).or_base(_MODULES)

        def settings(name: str) -> dict[str, Any]:
            return files.json(name) if files.find(name, is_decisive=True) else {}

        with interpreting(f"A file of sentence-transformers in {files.name}"):
            fields, length = dict[str, Any](), None
            if listed := files.find(_MODULES, is_decisive=True):
                fields = _of_modules(parse_json(read_text(listed)), files)
                model, whole = settings(_OF_THE_MODEL), settings(_OF_THE_WHOLE)
                length = model.pop("max_seq_length", None)
                fields["lower_case"] = bool(model.pop("do_lower_case", False))
                fields |= _of_the_whole(whole)
                for key, value in model.items():
                    if value and value != _USUAL.get(key):
                        raise UsageError(
                            f"{files.name} has {key} in its {_OF_THE_MODEL}, which zoo lacks."
                        )
            length = length or settings("tokenizer_config.json").get("model_max_length")
            limits = [int(x) for x in (length, max_length) if x]
            return cls(**fields, length=min(limits, default=cls.length))

    def prompt(self, name: str | None) -> str:
        """What precedes a text of the kind `name`. Every model knows "query" and "document"."""
        prompts = dict(self.prompts)
        if name == "document":
            return next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), "")
        if (name := name or self.default_prompt) not in (None, "query", *prompts):
            known = ", ".join(dict.fromkeys(["query", "document", *prompts]))
            raise UsageError(f"This model has no prompt named {name!r}, only {known}.")
        return prompts.get(name or "", "")

    def encode(self, tokenizer: Tokenizer, text: str, prompt: str = "") -> tuple[list[int], int]:
        """The tokens of a `text` after a `prompt`, and how many of the first are not pooled.

        `tokenizer` is the model's.
        """
        whole, prompt = (x.lower() if self.lower_case else x for x in (prompt + text, prompt))
        tokens = tokenizer.encode_pair(whole, None, self.length)[0]
        if self.pool_prompt or not prompt:
            return tokens, 0
        alone = tokenizer.encode(prompt)
        return tokens, len(alone) - (alone[-1] in tokenizer.special_tokens.values())

    def vectors(
        self, model: Any, texts: PackedTexts, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*texts size"]:
        """The vector of each text. Short ones share a row, in which they do not see each other.

        Args:
            model: has `features(tokens, mask=)`. Only if that takes `segment_ids` are rows shared.
            texts: of a batch from `query_pairs`.
            key: for dropout.
        """
        packs = takes(model.features, "segment_ids")
        texts = texts if packs else texts.one_a_row()
        # Rows that the devices do not divide would be gathered to be pooled.
        spare = -texts.row_count % count_of(BATCH_AXES, ambient_sizes())
        texts = dataclasses.replace(texts, row_count=texts.row_count + spare)
        count, steps = texts.starts.size, jnp.arange(texts.tokens.shape[-1])
        tokens, positions = texts.in_rows(texts.tokens), texts.in_rows(steps)
        owners = texts.in_rows(jnp.arange(count).reshape(*texts.starts.shape, 1))
        segments = {"segment_ids": owners + 1} if packs else {}
        hidden = batched(model.features)(tokens.clip(0), mask=tokens >= 0, key=key, **segments)

        pooled_by = jnp.where(positions >= texts.in_rows(texts.unpooled[..., None]), owners, -1)
        hidden = hidden.reshape(-1, hidden.shape[-1])
        vectors = self._pool_each(hidden, pooled_by.ravel(), positions.ravel(), count)
        # Texts that were joined from two batches may have claimed the same places.
        is_intact = (
            _sum_by(owners.ravel(), jnp.ones(owners.size, int), count) == texts.lengths.ravel()
        )
        return jnp.where(is_intact[:, None], vectors, jnp.nan).reshape(*texts.starts.shape, -1)

    def _pool_each(
        self,
        hidden: Float[Array, "tokens dim"],
        owners: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        count: int,
    ) -> Float[Array, "count size"]:
        """`owners` numbers each token's text, or is -1 at one that is not pooled."""
        hidden = hidden.astype(jnp.promote_types(hidden.dtype, jnp.float32))
        parts = [_pooled(kind, hidden, owners, positions, count) for kind in self.pooling]
        vectors = jnp.concatenate(parts, -1)
        if self.normalise:
            vectors /= jnp.sqrt(jnp.maximum((vectors * vectors).sum(-1, keepdims=True), 1e-24))
        return vectors[:, : self.size]

    def _files(self, dim: int) -> dict[str, str]:
        """As every release of sentence-transformers reads them."""
        steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(list(steps.items())[: 2 + self.normalise])
        ]
        pooling: dict[str, Any] = {key: name in self.pooling for name, key in _POOLINGS.items()}
        if list(self.pooling) != [name for name in _POOLINGS if name in self.pooling]:
            pooling = {"pooling_mode": self.pooling}  # in an order that those cannot say
        whole = {"prompts": dict(self.prompts), "default_prompt_name": self.default_prompt}
        contents = {
            _MODULES: modules,
            _POOLING: {
                "word_embedding_dimension": dim,
                **pooling,
                "include_prompt": self.pool_prompt,
            },
            _OF_THE_MODEL: {"max_seq_length": self.length, "do_lower_case": self.lower_case},
            _OF_THE_WHOLE: whole
            | {"similarity_fn_name": self.similarity}
            | ({"truncate_dim": self.size} if self.size else {}),
        }
        return {name: json.dumps(x, indent=2) for name, x in contents.items()}


def _of_modules(modules: list[Mapping[str, Any]], files: Repository) -> dict[str, Any]:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    is_theirs = all(module["type"].startswith("sentence_transformers.") for module in modules)
    if not is_theirs or kinds not in (
        ["Transformer", "Pooling"],
        ["Transformer", "Pooling", "Normalize"],
    ):
        raise UsageError(
            f"{files.name} has the steps {', '.join(x['type'] for x in modules)}, but zoo "
            "implements only sentence-transformers' Transformer, Pooling and Normalize."
        )
    if (modules[0]["path"], modules[1]["path"]) != ("", "1_Pooling"):
        raise UsageError(
            f"{files.name} has its steps in other folders. Load it in sentence-transformers, "
            "and save it again."
        )
    stored = files.json(_POOLING)
    listed = [name for name, key in _POOLINGS.items() if stored.get(key)] or ["mean"]
    return {
        "pooling": stored.get("pooling_mode") or listed,
        "pool_prompt": stored.get("include_prompt", True),
        "normalise": len(kinds) == 3,
    }


def _of_the_whole(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "prompts": {name: text or "" for name, text in (stored.get("prompts") or {}).items()},
        "default_prompt": stored.get("default_prompt_name"),
        "size": stored.get("truncate_dim"),
        "similarity": stored.get("similarity_fn_name") or "cosine",
    }


def _sum_by(owners: Int[Array, " tokens"], values: Array, count: int) -> Array:
    return jax.ops.segment_sum(values, owners, count)  # which leaves out the negative


def _pooled(kind: str, hidden: Array, owners: Array, positions: Array, count: int) -> Array:
    if kind == "max":
        return jnp.maximum(jax.ops.segment_max(hidden, owners, count), -1e9)
    if kind == "cls":
        weights = positions == jax.ops.segment_min(positions, owners, count)[owners]
    elif kind == "lasttoken":
        weights = positions == jax.ops.segment_max(positions, owners, count)[owners]
    else:
        weights = positions + 1 if kind == "weightedmean" else jnp.ones_like(positions)
    weights = weights.astype(hidden.dtype)[:, None]
    divisor = jnp.maximum(_sum_by(owners, weights, count), 1)
    total = _sum_by(owners, hidden * weights, count)
    return total / (jnp.sqrt(divisor) if kind == "mean_sqrt_len_tokens" else divisor)
