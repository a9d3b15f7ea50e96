"""All of a row reaches the model, or the row is refused."""

import json

import pytest

import zoo
from tests.files import TURNS, in_letters, letters, talk, write
from tests.helpers import in_peft, needs_transformers

CALLS = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% if not enable_thinking | default(true) %}Be quick.{% endif %}"
) + TURNS.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}",
)
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "High water"}}]
ENDS = {"eos_token": "<|end|>"}


def read_and_learned(rows, tokenizer=None, **options):
    found = zoo.data.conversations(rows, tokenizer or letters(CALLS), **options)[0]
    return in_letters(found["tokens"][found["segment_ids"] > 0]), in_letters(found["targets"])


def turns(*pairs):
    return "".join(f"<|start|>{role}\n{text}<|end|>\n" for role, text in pairs)


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": sharegpt(("human", "a\n\nb"), ("gpt", "c")), "id": 7, "source": "web"},
        {"instruction": "a", "input": "b", "output": "c", "text": "### a b c"},
        {"instruction": "a", "context": "b", "response": "c"},
        {"prompt": "a", "input": "b", "completion": "c", "label": True},
        {"instruction": "a\n\nb", "input": "", "output": "c", "label": "positive"},
        {"messages": talk("a\n\nb"), "completion": "c"},
        {"messages": talk("a\n\nb", "c"), "prompt": "a\n\nb"},
        {"messages": str(talk("a\n\nb", "c"))},
        {"messages": str(talk("a\n\nb", "c")).replace("}, {", "}\n {")},  # as NumPy prints it
        {"prompt": str(talk("a\n\nb")), "completion": str([answer("c")])},
        {"prompt": talk("a\n\nb")[0], "completion": answer("c")},
    ],
)
def test_each_shape_gives_the_same_conversation(row):
    assert read_and_learned([row]) == (turns(("user", "a\n\nb"), ("assistant", "c")), "c<|end|>")


@pytest.mark.parametrize("history", [[["a", "b"]], '[["a", "b"]]', talk("a", "b")])
def test_a_history_is_read_and_not_learned(history):
    row = {"system": "s", "history": history, "prompt": "c", "completion": "d"}
    said = zip(["system", "user", "assistant", "user", "assistant"], "sabcd", strict=True)
    assert read_and_learned([row]) == (turns(*said), "d<|end|>")


CALL = {"name": "tides", "arguments": {"port": "Hull"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
RESULT = [{"role": "tool", "content": "12:04"}, answer("Noon.")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*talk("?"), answer(None, tool_calls=[{"function": CALL}]), *RESULT]},
        {"messages": [*talk("?"), answer("", tool_calls=[{"function": AS_TEXT}]), *RESULT]},
        {"messages": [*talk("?"), answer(None, function_call=AS_TEXT), *RESULT]},
        {
            "tools": json.dumps(TOOLS),
            "conversations": sharegpt(
                ("human", "?"),
                ("function_call", json.dumps(CALL)),
                ("observation", "12:04"),
                ("gpt", "Noon."),
            ),
        },
    ],
)
def test_calls_are_learned_and_their_results_only_read(row):
    call = 'tides{"port": "Hull"}'
    said = [("user", "?"), ("assistant", call), ("tool", "12:04"), ("assistant", "Noon.")]
    expected = turns(("tools", json.dumps(TOOLS)), *said), f"{call}<|end|>Noon.<|end|>"
    assert read_and_learned([{"tools": TOOLS} | row]) == expected


def test_parquet_adds_no_arguments_of_other_calls(tmp_path):
    import pyarrow.parquet

    calls = [{"name": "f", "arguments": {name: 1}} for name in "ab"]
    rows = [{"messages": [*talk("?"), answer("", tool_calls=[{"function": x}])]} for x in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    learned = read_and_learned(zoo.data.rows(tmp_path / "t.parquet"))[1]
    assert learned == 'f{"a": 1}<|end|>f{"b": 1}<|end|>'


def test_a_rows_settings_reach_the_template():
    row = {"messages": talk("a", "b"), "chat_template_kwargs": '{"enable_thinking": false}'}
    assert read_and_learned([row])[0].startswith("Be quick.")


@pytest.mark.parametrize(
    "mark",
    [{"loss_mask": 0}, {"masked": True}, {"trainable": False}, {"train": "false"}, {"weight": "0"}],
    ids=str,
)
def test_what_is_marked_is_not_learned(mark):
    ((name, value),) = mark.items()
    each = [None, value, None, name != "masked"]
    for rows in (
        [{"messages": [*talk("?"), answer("no", **mark), *talk("?", "yes")]}],
        [{"messages": talk("?", "no", "?", "yes"), name: each}],
        [{"messages": talk("?", "no"), **mark}, {"messages": talk("?", "yes")}],
    ):
        assert read_and_learned(rows)[1] == "yes<|end|>"


def test_a_completion_that_is_labelled_false_is_left_out_and_counted(tmp_path):
    path = write(tmp_path / "t.csv", "prompt,completion,label\n?,no,False\n?,yes,True\n")
    found = zoo.data.conversations(zoo.data.rows(path), letters())
    assert in_letters(found[0]["targets"]) == "yes<|end|>"
    assert "1 marked not to be learned" in str(found)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"label": 0}, "two readings"),
        ({"weight": 0.5}, "whole or not at all"),
        ({"completion_mask": [0, 1, 1]}, "whole or not at all"),
        ({"completion": "other"}, "under 'completion' that its conversation lacks"),
        ({"context": "other"}, "under 'context'"),
        ({"reasoning": "other"}, "under 'reasoning'"),
        ({"images": ["a.png"]}, "under 'images'"),
        ({"tools": TOOLS}, "leaves out the tools"),
        ({"documents": [{"title": "t", "text": "other"}]}, "leaves out the documents"),
        ({"chat_template_kwargs": {"persona": "A pirate"}}, "does not read persona"),
    ],
    ids=lambda x: None if isinstance(x, str) else min(x),
)
def test_a_column_is_used_or_refused_until_it_is_skipped(more, message):
    rows = [{"messages": talk("a", "b"), **more}]
    with pytest.raises(zoo.UsageError, match=f"{message}.*--skip {min(more)}"):
        read_and_learned(rows, letters())
    assert read_and_learned(rows, letters(), skip=list(more))[1] == "b<|end|>"


STRIPS = TURNS.replace("m.content", "m.content.split('</think>')[-1]")
STRIPS_EARLIER = TURNS.replace("m.content", "m.content if loop.last else m.content.split('>')[-1]")


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (STRIPS, talk("?", "<think>lost</think>42")),
        (STRIPS, talk("?", "<think>lost</think>42", "?", "43")),
        (TURNS, [*talk("?"), answer("42", reasoning_content="lost")]),
        (TURNS, [*talk("?"), answer("", tool_calls=[{"name": "lost"}])]),
        (TURNS.replace("in messages", "in messages[-2:]"), talk("lost", "a", "?", "b")),
        *(
            (
                TURNS.replace("in messages", f"in messages if m.role != '{role}'"),
                [{"role": role, "content": "lost"}, *talk("lost and found", "a")],
            )
            for role in ("system", "tool")
        ),
    ],
)
def test_text_that_the_template_leaves_out_is_refused(template, messages):
    with pytest.raises(zoo.UsageError, match=r"Row 1 .* leaves out the .*'lost'"):
        read_and_learned([{"messages": messages}], letters(template))


def test_a_template_may_drop_the_thoughts_of_earlier_answers():
    messages = talk("?", "<think>a</think>1", "?", "<think>b</think>2")
    learned = read_and_learned([{"messages": messages}], letters(STRIPS_EARLIER))[1]
    assert learned == "1<|end|><think>b</think>2<|end|>"


def test_without_a_template_a_completion_follows_its_prompt():
    tokenizer = letters(None, start=True, settings=ENDS)
    found = read_and_learned([{"prompt": "Sky:", "completion": " blue"}], tokenizer)
    assert found == ("<|start|>Sky: blue<|end|>", " blue<|end|>")
    assert read_and_learned([{"text": "Sky"}], tokenizer) == ("<|start|>Sky<|end|>", "Sky<|end|>")
    with pytest.raises(zoo.UsageError, match="no chat template"):
        read_and_learned([{"system": "s", "prompt": "a", "completion": "b"}], tokenizer)


def test_a_model_learns_to_stop_where_its_template_writes_no_end():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    rows = [{"messages": talk("a", "b", "c", "d")}]
    read, learned = read_and_learned(rows, letters(template, settings=ENDS))
    assert "<|end|>" not in read and learned == "b<|end|>d<|end|>"
    with pytest.raises(zoo.UsageError, match="never learn to stop"):
        read_and_learned(rows, letters(template))


def test_by_default_the_longest_conversation_is_whole():
    found = zoo.data.conversations([{"messages": talk("question", "answer") * 20}], letters())
    assert found.cut == 0 and in_letters(found[0]["targets"]) == "answer<|end|>" * 20


@pytest.mark.hub
@needs_transformers
def test_calls_have_the_tokens_and_targets_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    template = CALLS.replace("<|start|>", "<|im_start|>").replace("<|end|>", "<|im_end|>")
    calling = answer("", tool_calls=[{"type": "function", "function": CALL}])
    messages = [*talk("High water?"), calling, *RESULT]
    cases = [{"conversation": messages}]
    cases += [{"conversation": messages[:i], "add_generation_prompt": True} for i in (1, 3)]
    common = {"name": name, "tools": TOOLS, "chat_template": template}
    listed = json.dumps([case | common for case in cases])
    tokens, *prompts = in_peft("templates", write(tmp_path / "cases.json", listed))
    tokenizer = zoo.data.Tokenizer.from_pretrained(name)
    tokenizer.settings["chat_template"] = template
    found = zoo.data.conversations([{"messages": messages, "tools": TOOLS}], tokenizer)[0]
    assert found["tokens"][found["segment_ids"] > 0].tolist() == tokens
    end, starts = tokenizer.special_tokens["<|im_end|>"], map(len, prompts)
    expected = [token for at in starts for token in tokens[at : tokens.index(end, at) + 1]]
    assert found["targets"][found["targets"] >= 0].tolist() == expected
