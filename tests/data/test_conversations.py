import json

import numpy as np
import pytest

import zoo
from tests.files import MEANINGS, TEMPLATE, chat_model, json_lines, talk
from tests.helpers import in_peft, mesh, needs_transformers, start
from zoo.data._tables.row import as_rows
from zoo.data._text.shapes import Columns, conversation_in

END = 22


def with_template(template=TEMPLATE):
    tokenizer = zoo.data.Tokenizer.from_pretrained(MEANINGS / "llama")
    tokenizer.settings["chat_template"] = template
    return tokenizer


def targets_of(row, tokenizer=None):
    targets = zoo.data.conversations([row], tokenizer or with_template(), 32)[0]["targets"]
    return targets[targets >= 0].tolist()


def test_only_the_answers_and_their_ends_are_targets():
    row = {"messages": talk("w6 w7", "w6 w7", "w8", "w10")}
    example = zoo.data.conversations([row], with_template(), 20)[0]
    tokens = [1, 3, 6, 7, END, 5, 4, 6, 7, END, 5, 3, 8, END, 5, 4, 10, END, 5]
    assert with_template().apply_chat_template(row["messages"]) == tokens
    assert example["tokens"].tolist() == [*tokens, 0]
    assert example["targets"].tolist() == [-1] * 6 + [6, 7, END] + [-1] * 6 + [10, END] + [-1] * 3
    assert example["segment_ids"].tolist() == [1] * 19 + [0]


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "w6", "completion": "w7"},
        {"system": "w8", "prompt": "w6", "completion": "w7", "messages": None},
        {"prompt": talk("w6", "w8", "w6"), "completion": talk("", "w7")[1:]},
        {"prompt": json.dumps(talk("w6")), "completion": json.dumps(talk("", "w7")[1:])},
        {"prompt": "w6", "completion": "w7", "messages": float("nan")},
        {"messages": json.dumps(talk("w6", "w7"))},
        {"messages": [{"Role": "User", "content": "w6"}, {"role": "ASSISTANT", "Content": "w7"}]},
        {"messages": talk("w6", [{"type": "text", "text": "w7"}])},
        {"messages": [*talk("w6"), talk("", "w8")[1] | {"weight": 0}, *talk("w6", "w7")]},
    ],
)
def test_the_forms_of_a_row(row):
    assert targets_of(row) == [7, END]


def contents_of(row, prompt="prompt"):
    found = conversation_in(next(as_rows([row])), Columns("messages", prompt, "completion"))
    return [message["content"] for message in found.messages]


def test_which_columns_make_the_conversation():
    row = {"messages": talk("a", "b"), "system": "s", "question": "q", "completion": {"to": "Köln"}}
    assert contents_of(row | {"completion": "b"}) == ["s", "a", "b"]
    assert contents_of(row, "question") == ["s", "q", '{"to": "Köln"}']
    assert contents_of({"prompt": "[1]", "completion": '[{"a": 1}]'}) == ["[1]", '[{"a": 1}]']
    own = [{"role": "system", "content": "own"}, *talk("a", "b")]
    assert contents_of({"messages": own, "system": "own"}) == ["own", "a", "b"]
    with pytest.raises(zoo.UsageError, match="has no column 'questoin'"):
        contents_of(row, "questoin")


def test_a_template_that_writes_the_last_answer_differently():
    """As Qwen3's does, which puts an empty thought there."""
    last = "{{ 'w30 ' if loop.last and message.role == 'assistant' }}{{ message.content }}"
    tokenizer = with_template(TEMPLATE.replace("{{ message.content }}", last))
    assert targets_of({"messages": talk("w6", "w7", "w6", "w8")}, tokenizer) == [7, END, 30, 8, END]


def test_packed_conversations_have_the_loss_that_they_have_alone():
    rows = [{"prompt": "w6 " * (i % 3 + 1), "completion": f"w{i + 10} w7"} for i in range(5)]
    model, tokenizer = zoo.from_pretrained(MEANINGS / "llama"), with_template()
    packed = zoo.data.conversations(rows, tokenizer, 28)
    alone = [zoo.data.conversations([row], tokenizer, 28)[0] for row in rows]
    trainer, state = start(mesh(), model, loss=zoo.losses.language_modeling)
    found, expected = (
        trainer.evaluate(state, zoo.data.batches(source, 1))["loss"] for source in (packed, alone)
    )
    assert len(packed) == 3 and found == pytest.approx(expected, rel=1e-6)


def test_what_is_cut_is_counted(tmp_path):
    pairs = [("w6", "w7"), ("w6", "w7 " * 9), ("w6 " * 20, "w7"), ("w6", "w7 w7 w7")]
    rows = json_lines(tmp_path / "t.jsonl", [{"messages": talk(*pair)} for pair in pairs])
    with pytest.warns(UserWarning, match="2 of 4 conversations were cut.* 1 of those.*line 2"):
        found = zoo.data.conversations(zoo.data.rows(rows), with_template(), 9)
    assert (found.count, found.cut, found.dropped, len(found)) == (4, 2, 1, 3)
    assert (found[np.arange(3)]["targets"] >= 0).sum(1).tolist() == [2, 4, 4]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "w6"}, "has no column 'messages'.*only question.*--prompt-column"),
        ({"prompt": "w6", "completion": " "}, "has an empty completion"),
        ({"messages": talk("w6")}, "has no answer"),
        ({"messages": "w6"}, "must have a JSON list"),
        ({"messages": [{"from": "nobody", "value": "w6"}]}, "has the message"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "has the tool call"),
        ({"messages": [{"role": "assistant", "function_call": {"a": 1}}]}, "has the tool call"),
        ({"prompt": "w6", "completion": float("nan")}, "has an empty completion"),
        ({"messages": talk("w6", "w7 \ud83d")}, "has half a character"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, row, message):
    path = json_lines(tmp_path / "t.jsonl", [{"messages": talk("w6", "w7")}, row])
    with pytest.raises(zoo.UsageError, match=f"t.jsonl, line 2, {message}"):
        zoo.data.conversations(zoo.data.rows(path), with_template(), 32)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_runs_in_the_sandbox(template, message):
    with pytest.raises(zoo.UsageError, match=message):
        with_template(template).apply_chat_template(talk("w6"))


@pytest.mark.hub
@needs_transformers
def test_templates_give_transformers_tokens(tmp_path):
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", talk(" Grüß <b>dich</b>\n", "Hi ", "?")
    others = """{{ eos_token }}{% for m in messages %}
        {% if loop.index > 2 %}{% break %}{% endif %}
        {% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}
    {% endfor %}{{ tools is none }} {{ strftime_now("%Y") }}
    """
    cases = [
        {"name": name, "conversation": messages, "add_generation_prompt": True},
        {"name": name, "conversation": [{"role": "system", "content": "Be brief."}, *messages]},
        {"name": name, "conversation": messages, "chat_template": others},
        {"name": str(chat_model(tmp_path / "tiny")), "conversation": talk("w6", "w7")},
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    for case, expected in zip(cases, in_peft("templates", tmp_path / "cases.json"), strict=True):
        tokenizer = zoo.data.Tokenizer.from_pretrained(case["name"])
        tokenizer.settings |= {key: case[key] for key in case.keys() & {"chat_template"}}
        prompt = case.get("add_generation_prompt", False)
        assert tokenizer.apply_chat_template(case["conversation"], prompt) == expected
