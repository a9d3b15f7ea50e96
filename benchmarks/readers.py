"""How the readers' time grows: each gets an input, and one ten times its size.

python -m benchmarks.readers
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import zoo
from zoo._runs import RunDirectory

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def one_line_of_json(folder: Path, times: int) -> Callable[[], Any]:
    (folder / "t.json").write_text(json.dumps([{"text": "word " * 2000}] * 1000 * times))
    return lambda: zoo.data.rows(folder / "t.json")


def text_files(folder: Path, times: int) -> Callable[[], Any]:
    for i in range(2000 * times):
        (folder / f"note{i}.txt").write_text(f"hello {i}\n")
    return lambda: zoo.data.load_splits(folder)


def one_conversation(folder: Path, times: int) -> Callable[[], Any]:
    tokenizer = zoo.data.Tokenizer.from_pretrained(CHAT)
    turn = [{"role": role, "content": "some words to say " * 5} for role in ("user", "assistant")]
    return lambda: zoo.data.conversations([{"messages": turn * 200 * times}], tokenizer)


def distinct_labels(folder: Path, times: int) -> Callable[[], Any]:
    rows = [{"text": "a", "label": f"tag {i // 2}"} for i in range(4000 * times)]
    texts, tokenizer = (
        zoo.data.TextFormat(task="multi-label"),
        zoo.data.Tokenizer.of_characters("a"),
    )
    return lambda: zoo.data.labelled_texts(rows, tokenizer, texts, texts.classes_in(rows))


def bytes_of_a_report(folder: Path, classes: int) -> int:
    report = {"step": 1, "eval_confusion": np.eye(classes, dtype=int).tolist()}
    RunDirectory(folder).log([report], is_first=True)
    return (folder / "metrics.jsonl").stat().st_size


def seconds(case: Callable[[Path, int], Callable[[], Any]], times: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        read, found = case(Path(folder), times), []
        for _ in range(3):
            start = time.perf_counter()
            read()
            found.append(time.perf_counter() - start)
    return min(found)


def main() -> None:
    for case in (one_line_of_json, text_files, one_conversation, distinct_labels):
        small, large = seconds(case, 1), seconds(case, 10)
        print(f"{case.__name__}: {small:.2f} s to {large:.2f} s, {large / small:.1f} times")
    with tempfile.TemporaryDirectory() as folder:
        few, many = (bytes_of_a_report(Path(folder), classes) for classes in (100, 1000))
    print(f"metrics.jsonl: {few:,} to {many:,} bytes a report, {many / few:.1f} times")


if __name__ == "__main__":
    main()
