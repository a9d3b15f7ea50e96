"""`zoo eval`, and the other commands on models that are no runs."""

import json
import math

import equinox as eqx
import jax
import numpy as np
import pytest
from click.testing import CliRunner

import zoo
from tests.files import MEANINGS, chat_model, json_lines, talk, write
from tests.helpers import cli
from zoo._cli.app import zoo as commands
from zoo._tasks.measures import edits_between, of_labels, words_in

LLAMA = MEANINGS / "llama"


def evaluated(*arguments):
    return json.loads(cli("eval", *arguments, "--json"))


def losses_of(tokens):
    """By the model's plain call."""
    logits = eqx.filter_jit(zoo.from_pretrained(LLAMA))(np.array(tokens))
    return -np.array(jax.nn.log_softmax(logits))[np.arange(len(tokens) - 1), tokens[1:]]


def encoded(text):
    return zoo.data.Tokenizer.from_pretrained(LLAMA).encode(text)


def test_the_perplexity_of_a_text_beside_an_export_of_the_model(tmp_path):
    cli("export", LLAMA, tmp_path / "copy")
    text = write(tmp_path / "a.txt", "w6 w7 w9 w12 w8")
    first, second = evaluated(LLAMA, tmp_path / "copy", "--data", text)
    expected = losses_of(encoded(text.read_text())).mean()
    assert first["loss"] == second["loss"] == pytest.approx(expected, rel=1e-5)
    assert first["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    assert f"{first['loss']:.4f}" in cli("eval", LLAMA, "--data", text)


@pytest.mark.slow
def test_only_a_chats_answers_count_on_any_mesh(tmp_path):
    chats = json_lines(tmp_path / "a.jsonl", [{"messages": talk("w6", "w7 w8")}] * 3)
    found = evaluated(chat_model(tmp_path / "model"), "--data", chats, "--mesh", "tensor=2")
    expected = losses_of([1, 3, 6, 22, 5, 4, 7, 8, 22])[-3:].mean()
    assert (found["loss"], found["tokens"]) == pytest.approx((expected, 9), rel=1e-5)


def test_the_likeliest_choice_is_the_answer(tmp_path):
    choices = ["w7", "w8", "w9"]
    best = int(np.argmin([losses_of(encoded(f"w6 {choice}"))[-1] for choice in choices]))
    answers = [best, "ABC"[best], choices[best], (best + 1) % 3]
    rows = [{"question": "w6", "choices": choices, "answer": answer} for answer in answers]
    assert evaluated(LLAMA, "--data", json_lines(tmp_path / "a.jsonl", rows))["accuracy"] == 0.75


def test_the_figures_of_labels_and_of_words():
    logits = np.float32([[2, 0, 0], [2, 0, 0], [0, 2, 0], [0, 2, 0]])
    found = of_labels(logits, np.array([0, 1, 1, 1]), "abc")
    assert (found["accuracy"], found["f1"]) == pytest.approx((0.75, (2 / 3 + 4 / 5) / 2))
    assert (found["classes"], found["confusion"]) == (["a", "b"], [[1, 0], [1, 2]])
    assert edits_between(words_in("It's a fine day, Sir."), words_in("its fine bay sir now")) == 3


@pytest.mark.slow
def test_prompts_from_the_input_get_what_each_gets_alone():
    flags = ["--max-new-tokens", "5", "--num-beams", "2", "--set", "forced_eos_token_id=9"]
    prompts = ["w6", "w7 w8 w9"]
    result = CliRunner().invoke(
        commands, ["generate", str(LLAMA), *flags], input="\n".join(prompts)
    )
    rows = map(json.loads, result.stdout.splitlines())
    alone = [cli("generate", LLAMA, prompt, *flags).strip() for prompt in prompts]
    assert [row["prompt"] + row["completion"] for row in rows] == alone
