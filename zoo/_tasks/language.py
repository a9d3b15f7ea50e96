"""Evaluating a language model: on text, on conversations, or on questions with choices."""

import itertools
import math
from typing import Any

import equinox as eqx
import numpy as np

from zoo import data, losses
from zoo._base import UsageError, readable
from zoo._tasks.measures import Track, of_tokens, token_losses
from zoo._tasks.task import Loaded
from zoo._train import Report

_USUAL_LENGTH = 1024  # of a window of text


def evaluate_language(
    loaded: Loaded,
    tokenizer: data.Tokenizer,
    name: str,
    track: Track,
    batch_size: int,
    length: int | None,
    **columns: Any,
) -> Report:
    limit = getattr(getattr(loaded.model, "config", None), "max_length", None) or 2**31
    if length is not None and length > limit:
        raise UsageError(f"--length is {length}, but {loaded.name} reads at most {limit} tokens.")

    def losses_of(source: Any) -> tuple[np.ndarray, int]:
        """The sum for each example, and the number of targets."""
        sums, count = [], 0
        for batch in track(data.batches(source, batch_size, shuffle=False)):
            sums.append(loaded.run(token_losses, batch).sum(1, dtype=np.float64))
            count += int((batch["targets"] >= 0).sum())
        return np.concatenate(sums), count

    rows = (
        data.rows(name, ["text", "messages", "prompt", "choices", "chosen"])
        if _is_a_table(name)
        else None
    )
    names = {x: loaded.flags.get(f"{x}_column", x) for x in ("prompt", "chosen", "rejected")}
    has_pairs = rows is not None and names["chosen"] in rows[0] and names["rejected"] in rows[0]
    if rows is not None and has_pairs and not columns.keys() & {"messages", "completion"}:
        length = length or loaded.flags.get("length") or min(limit, _USUAL_LENGTH)
        pairs = data.preferences(rows, tokenizer, length, **names | columns)
        return _of_preferences(loaded, data.batches(pairs, batch_size, shuffle=False), track)
    if rows is not None and data.has_choices(rows[0]):
        return _of_choices(rows, tokenizer, length or limit, losses_of)
    if rows is not None and (columns or _is_a_conversation(rows[0])):
        chats = data.conversations(rows, tokenizer, length, **columns)
        if chats.length > limit:
            chats = data.conversations(rows, tokenizer, limit, **columns)
        sums, count = losses_of(chats)
        return of_tokens(sums.sum(), count)
    text = held_out_part(name)
    if not isinstance(text, data.TextSource):
        raise UsageError(f"{name} holds images, but {loaded.name} is a language model.")
    sums, count = losses_of(
        data.token_windows(text, tokenizer, length or min(limit, _USUAL_LENGTH))
    )
    bits = float(sums.sum() / math.log(2) / text._length)  # which two tokenizers can be compared by
    return of_tokens(sums.sum(), count) | {"bits_per_character": bits}


def _of_preferences(loaded: Loaded, batches: data.Batches, track: Track) -> Report:
    """The reference is the model that a run began with. A checkpoint is its own."""

    def scores_of(model: Any) -> np.ndarray:
        each = (loaded._replace(model=model).run(_of_answers, batch) for batch in track(batches))
        return np.concatenate(list(each), dtype=np.float64)

    own = scores_of(loaded.model)
    rewards = loaded.flags.get("beta", 0.1) * (
        own - (scores_of(loaded.base()) if loaded.base else own)
    )
    margins = rewards[:, 0] - rewards[:, 1]
    return {
        "loss": float(np.logaddexp(0, -margins).mean()),
        "accuracy": float((margins > 0).mean()),
        "margin": float(margins.mean()),
        "accuracy_by_likelihood": float((own[:, 0] > own[:, 1]).mean()),
        "examples": len(own),
    }


@eqx.filter_jit
def _of_answers(model: Any, state: None, batch: Any) -> Any:
    return losses.preference_reference(model, batch)["reference"]


def held_out_part(name: str, size: Any = None) -> Any:
    """The validation split, else a test split with labels, else all there is."""
    splits = data.find_splits(name)
    names: list[str] = [split for split in ("val", "test", "train") if split in splits] or list(
        splits
    )
    sources = (data.open_source(splits[x], f"{name} ({x})", size, None, None) for x in names)
    return next((source for source in sources if getattr(source, "labelled", True)), None)


def _is_a_table(name: str) -> bool:
    if (path := readable(name)).is_dir():
        files = data.files_under(path)
        return any(map(data.is_table, files)) and not any("text" in x for x in _first_row(files))
    return data.is_table(name)


def _first_row(files: list[str]) -> list[data.Row]:
    return [data.rows(next(filter(data.is_table, files)))[0]]


def _is_a_conversation(row: data.Row) -> bool:
    return "text" not in row or any(x in row for x in ("messages", "prompt", "instruction"))


def _of_choices(
    rows: data.RowSource, tokenizer: data.Tokenizer, length: int, losses_of: Any
) -> Report:
    """Each choice follows its question after a space. The likeliest is the model's answer."""
    questions = [data.question_in(row) for row in rows]

    def encoded(row: data.Row, question: str, choice: str) -> tuple[list[int], list[int]]:
        asked = question.rstrip()
        tokens = tokenizer.encode(asked + (question[len(asked) :] or " ") + choice.lstrip())
        start = min(max(len(tokenizer.encode(asked)), 1), len(tokens) - 1)
        if len(tokens) - 1 > length:
            raise UsageError(f"{row.place} has {len(tokens)} tokens, over the limit of {length}.")
        return tokens[:-1], [-1] * (start - 1) + tokens[start:]

    pairs = zip(rows, questions, strict=True)
    examples = (encoded(row, x.text, choice) for row, x in pairs for choice in x.choices)
    source = data.Padded.of(examples, ("tokens", "targets"), {"tokens": "mask"}, length)
    sums, _ = losses_of(source)
    firsts = [0, *itertools.accumulate(len(question.choices) for question in questions)]
    rights, by_length, total, count = [], [], 0.0, 0
    for first, (_, choices, right) in zip(firsts, questions, strict=False):
        own = sums[first : first + len(choices)]
        rights.append(own.argmin() == right)
        by_length.append((own / [len(choice) for choice in choices]).argmin() == right)
        total, count = (
            total + own[right],
            count + int((source[first + right]["targets"] >= 0).sum()),
        )
    return {
        "loss": of_tokens(total, count)["loss"],
        "accuracy": float(np.mean(rights)),
        "accuracy_per_character": float(np.mean(by_length)),
        "examples": len(questions),
    }
