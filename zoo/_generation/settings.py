"""From a checkpoint's settings of generation, and the user's, to a search."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from zoo._base import UsageError, check_count, check_number, first_few, interpreting
from zoo._generation.request import Request
from zoo._generation.rules import Rules
from zoo._generation.searches import Beams, OneByOne, Sampling, Search
from zoo._generation.stops import Stops
from zoo.data import Tokenizer
from zoo.models import GENERATION_LACKED, GENERATION_SETTINGS, SAMPLING_LACKED, Extras

_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_USUAL_COUNT = 32


def settings_of(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting, by transformers' names. What is `given` overrides the checkpoint's."""
    known = GENERATION_SETTINGS | GENERATION_LACKED | SAMPLING_LACKED
    if unknown := given.keys() - known.keys():
        raise UsageError(
            f"Generation has no setting {min(unknown)}, but {', '.join(GENERATION_SETTINGS)}."
        )
    config = getattr(model, "config", None)
    stored = Extras.of(config).generation_settings() if hasattr(config, "extras") else {}
    stored |= {"eos_token_id": getattr(config, "eos_id", None), "do_sample": False}
    if any(given.get(name) is not None for name in _ASK_FOR_SAMPLING):
        stored["do_sample"] = True
    for length in ("max", "min"):  # either of a pair overrides both
        if f"{length}_length" in given:
            stored.pop(f"{length}_new_tokens", None)
    settings = known | {name: x for name, x in (stored | dict(given)).items() if x is not None}
    settings["do_sample"] = bool(settings["do_sample"]) and settings["temperature"] != 0
    if settings["do_sample"] and "num_beams" not in given:
        settings["num_beams"] = 1
    lacked = GENERATION_LACKED | (SAMPLING_LACKED if settings["do_sample"] else {})
    if used := [name for name, off in lacked.items() if settings[name] not in (off, [], {})]:
        name, whose = used[0], "It was given" if used[0] in given else "The checkpoint asks for"
        raise UsageError(
            f"{whose} {name}={str(settings[name])[:40]}, which zoo does not implement. To generate "
            f"without it, pass {name}=None, or add --set {name}=null."
        )
    return settings


def counts_for(settings: Mapping[str, Any], request: Request) -> np.ndarray:
    """The most new tokens of each row."""
    lengths, count, limit = request.lengths, settings["max_new_tokens"], request.limit
    if lengths is None:  # inside jit, the padding has to count
        lengths = np.full(len(request.prompts), request.prompts.shape[1])
    longest = int(lengths.max())
    if count is None and settings["max_length"] is not None:
        check_count("max_length", settings["max_length"])
        total = min(settings["max_length"], limit or 2**31)
        if longest >= total or request.lengths is None:
            raise UsageError(
                f"The checkpoint's max_length is {total}, which counts the prompt, and that may "
                f"have {longest} tokens. Give max_new_tokens."
            )
        return (total - lengths).astype(np.int32)
    if count is None:
        count = _USUAL_COUNT if limit is None else max(min(_USUAL_COUNT, limit - longest), 1)
    check_count("max_new_tokens", count, 0)
    if limit is not None and longest + count > limit:
        raise UsageError(
            f"A prompt of {longest} tokens and {count} new ones exceed the model's context length, "
            f"{limit}. Shorten the prompt, or ask for at most {max(limit - longest, 0)}."
        )
    return np.full(len(lengths), count, np.int32)


def search_for(settings: Mapping[str, Any], rules: Rules, key: PRNGKeyArray | None) -> Search:
    check_count("num_beams", beams := settings["num_beams"])
    if not settings["do_sample"] and beams == 1:
        return OneByOne(rules, None)
    if not settings["do_sample"]:
        check_number("length_penalty", settings["length_penalty"])
        if (early := settings["early_stopping"]) not in (True, False, "never"):
            raise UsageError(f'early_stopping is {early!r}. Use True, False or "never".')
        early = early if early == "never" else bool(early)
        return Beams(rules, beams, np.float32(settings["length_penalty"]), early)
    temperature, top_k, top_p, min_p = (settings[name] for name in _ASK_FOR_SAMPLING)
    for name in ("temperature", "top_p", "min_p"):
        check_number(name, settings[name])
    if temperature < 0 or not 0 < top_p <= 1 or not 0 <= min_p <= 1:
        raise UsageError(
            f"Need temperature >= 0 and 0 < top_p <= 1 and 0 <= min_p <= 1, not {temperature}, "
            f"{top_p} and {min_p}."
        )
    check_count("top_k", top_k, 0)
    if beams > 1:
        raise UsageError(
            "Beams are searched, and not sampled. Leave out num_beams, or the sampling."
        )
    if key is None:
        raise UsageError("Sampling needs a key: pass key=jax.random.key(0), or temperature=0.")
    shares = (np.float32(top_p) if top_p < 1 else None, np.float32(min_p) if min_p else None)
    return OneByOne(rules, Sampling(key, np.float32(temperature), top_k or None, *shares))


def rules_for(
    settings: Mapping[str, Any], request: Request, counts: np.ndarray, tokenizer: Tokenizer | None
) -> Rules:
    vocabulary = np.arange(request.vocab_size)

    def tokens(name: str) -> np.ndarray:
        with interpreting(f"The setting {name}"):
            return np.array([] if settings[name] is None else settings[name], np.int32).reshape(-1)

    def marked(name: str) -> np.ndarray | None:
        found = np.isin(vocabulary, tokens(name))
        if name.startswith("forced") and len(tokens(name)) and not found.any():
            raise UsageError(f"{name} is {settings[name]}, which is no token of this model.")
        return found if found.any() else None

    check_number("repetition_penalty", penalty := settings["repetition_penalty"])
    if penalty <= 0:
        raise UsageError(f"repetition_penalty must be above 0, but is {penalty}. 1 is none.")
    check_count("no_repeat_ngram_size", settings["no_repeat_ngram_size"], 0)
    ends = tokens("eos_token_id")
    if not len(ends) and counts.min() < counts.max():
        raise UsageError(
            "max_length leaves these prompts different numbers of tokens, and there is no end "
            "token to fill the shorter rows with. Give max_new_tokens."
        )
    return Rules(
        (request.prompts + 1) * request.mask - 1,
        counts,
        ends,
        _stops(settings["stop_strings"], tokenizer, request.vocab_size),
        None if penalty == 1 else np.float32(penalty),
        settings["no_repeat_ngram_size"] or None,
        _bad_words(settings["bad_words_ids"] or [], ends),
        _least_counts(settings, request) if len(ends) else None,
        forced_first=marked("forced_bos_token_id"),
        forced_last=marked("forced_eos_token_id"),
        never=marked("suppress_tokens"),
        not_first=marked("begin_suppress_tokens"),
        renormalize=bool(settings["renormalize_logits"]),
    )


def _least_counts(settings: Mapping[str, Any], request: Request) -> Any:
    check_count("min_length", settings["min_length"], 0)
    if (count := settings["min_new_tokens"]) is not None:
        check_count("min_new_tokens", count, 0)
        return np.full(len(request.prompts), count, np.int32) if count else None
    return settings["min_length"] - request.mask.sum(1) if settings["min_length"] else None


def _bad_words(words: Sequence[Sequence[int]], ends: np.ndarray) -> np.ndarray | None:
    with interpreting("The setting bad_words_ids"):
        words = [word for word in words if len(word) > 1 or word[0] not in ends]
        longest = max(map(len, words), default=0)
        padded = [[-1] * (longest - len(word)) + list(word) for word in words]
        return np.array(padded, np.int32) if words else None


def _stops(stop: Any, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[Stops, ...]:
    listed = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(each, Sequence | np.ndarray) and len(each) for each in listed):
        raise UsageError(
            f"stop takes texts, or lists of tokens, but has {first_few(map(repr, listed))}."
        )
    found = []
    if sequences := [list(map(int, each)) for each in listed if not isinstance(each, str)]:
        found.append(Stops.of(sequences, [[token] for token in range(vocab_size)]))
    if texts := [each.encode() for each in listed if isinstance(each, str)]:
        if tokenizer is None:
            raise UsageError("To stop at a text, give generate the model's tokenizer=.")
        spellings = tokenizer._bytes_of_tokens[:vocab_size]
        found.append(Stops.of(texts, spellings + [b""] * (vocab_size - len(spellings))))
    return tuple(found)
