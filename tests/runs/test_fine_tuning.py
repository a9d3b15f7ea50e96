"""The recipes chat and classify, and what is done with their runs."""

import csv
import io
import json
import re
import shutil
import struct

import equinox as eqx
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors import safe_open
from tensorboardX.proto.event_pb2 import Event

import zoo
from tests.files import MEANINGS, chat_model, edit_json, json_lines, talk
from tests.helpers import KEY, cli, in_peft, needs_transformers
from zoo._cli.app import zoo as commands
from zoo._runs.trained import Trained
from zoo.recipes import chat

ANSWER = "w30 w31"


def train_chat(folder, *flags, out="run", pretrained="base", steps=30):
    line = ["--data", folder / "chats.jsonl", "--pretrained", folder / pretrained, "--length", 24]
    line += ["--lora-rank", 8, "--learning-rate", 0.03, "--eval-every", 10, "--steps", steps]
    return cli("train", "chat", *line, "--out", folder / out, *flags)


def chat_inputs(folder):
    shutil.copytree(chat_model(folder / "wide"), folder / "base")
    zoo.save_pretrained(zoo.from_pretrained(folder / "wide"), folder / "base", dtype="bfloat16")
    rows = [{"prompt": f"w{6 + i % 15}", "completion": ANSWER} for i in range(40)]
    json_lines(folder / "chats.jsonl", rows)
    return folder


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = chat_inputs(tmp_path_factory.mktemp("chats"))
    assert "examples of 24 tokens, 0 cut" in train_chat(folder, "--profile")
    return folder


def scalars(run):
    found = {}
    for file in sorted((run / "tensorboard").glob("events.out.tfevents.*")):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def reports(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_chat_run_learns_its_answer_and_keeps_only_what_it_trains(chats):
    assert cli("chat", chats / "run", "w7") == ANSWER + "\n"
    manifest = json.loads((chats / "run/checkpoints/30/manifest/metadata").read_text())
    stored = [path for path, entry in manifest["arrays"].items() if "in_base" not in entry]
    weights = [path for path in stored if path.startswith("model.")]
    assert len(weights) == 15 and all(path.endswith((".a", ".b", ".change")) for path in weights)

    logged, last = scalars(chats / "run"), reports(chats / "run")[-1]
    assert logged["eval/loss"][30] == pytest.approx(last["eval_loss"])
    first = reports(chats / "run")[0]
    assert first.keys() == {"step", "eval_loss"} and first["eval_loss"] > 1 > last["eval_loss"]
    between = map(json.loads, (chats / "run/losses.jsonl").read_text().splitlines())
    assert {x["step"]: x["loss"] for x in between} == pytest.approx(logged["train/loss"])
    losses = [logged["train/loss"][step] for step in range(21, 31)]
    assert min(losses) < last["train_loss"] < max(losses)
    rates = logged["train/learning_rate"]
    assert (rates[1], rates[2]) == pytest.approx((0, 0.03)) and rates[30] < 0.004
    assert (
        logged["train/gradient_norm"][1] > 0 < min(logged["throughput/steps_per_second"].values())
    )
    assert list((chats / "run/tensorboard/plugins/profile").glob("*/*.xplane.pb"))


@pytest.mark.slow
def test_a_run_opens_as_a_checkpoint_does(chats):
    tokenizer = zoo.data.Tokenizer.from_pretrained(chats / "run")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "w7"}], True)
    assert (
        tokenizer.decode(zoo.generate(zoo.from_pretrained(chats / "run"), [prompt], 8)[0]) == ANSWER
    )


@pytest.mark.slow
def test_chat_streams_and_keeps_the_conversation(chats, monkeypatch):
    result = CliRunner().invoke(commands, ["chat", str(chats / "run")], input="w7\n\nw8\n")
    assert result.stdout.splitlines()[0] == ANSWER and len(result.stdout.splitlines()) == 2
    trained = Trained(str(chats / "run"), zoo.make_mesh(data=1))
    conversation = trained.task.conversation(trained.loaded, system="w6", max_new_tokens=8, key=KEY)
    prompts, pieces, notes, generate = [], [], [], zoo.generate

    def noting(model, tokens, mask, **options):
        prompts.append(np.array(tokens)[mask].tolist())
        return generate(model, tokens, mask=mask, **options)

    monkeypatch.setattr("zoo._tasks.conversation.generate", noting)
    for _ in range(7):
        conversation.answer("w7", pieces.append, notes.append)
    said = prompts[1][len(prompts[0]) :]
    assert prompts[0] == [1, 9, 6, 22, 5, 3, 7, 22, 5, 4] and prompts[1][:10] == prompts[0]
    assert said[-7:] == [22, 5, 3, 7, 22, 5, 4] and len(pieces) > 7
    assert any("forgotten" in note for note in notes) and prompts[-1][:3] == [1, 9, 6]


@pytest.mark.slow
def test_exports_keep_the_precision_and_the_template(chats, tmp_path):
    exports = {"BF16": ["--dtype", "bfloat16"], "F32": [], "adapter": ["--adapter", "--best"]}
    for name, flags in exports.items():
        said = cli("export", chats / "run", tmp_path / name, *flags)
        assert ("of the changed weights go back" in said) == (name == "BF16")
        assert cli("chat", tmp_path / name, "w7") == ANSWER + "\n"
        with safe_open(next((tmp_path / name).glob("*.safetensors")), "numpy") as file:
            found = {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        assert found == {name.replace("adapter", "F32")}


@pytest.mark.slow
def test_an_export_stops_where_it_was_taught_to(tmp_path):
    (chat_inputs(tmp_path) / "base/generation_config.json").write_text('{"eos_token_id": 2}')
    train_chat(tmp_path, steps=2)
    cli("export", tmp_path / "run", tmp_path / "out")
    stored = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert stored["eos_token_id"] == [2, 22]


@pytest.mark.slow
def test_a_run_resumes_after_its_base_has_moved(tmp_path):
    train_chat(chat_inputs(tmp_path), steps=2)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(zoo.UsageError, match=r"pretrained was \S*base"):
        train_chat(tmp_path, pretrained="moved", steps=4)
    record = json.loads((file := tmp_path / "run/run.json").read_text())
    record["base"]["name"] = str(tmp_path / "moved")
    file.write_text(json.dumps(record))
    assert "Extending" in train_chat(tmp_path, pretrained="moved", steps=4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*spells the special token")
@pytest.mark.parametrize("released", [False, True], ids=["new", "of format 2 as released"])
def test_a_full_fine_tune_outlives_its_base_and_keeps_its_reading(tmp_path, released):
    rows = [{"prompt": f"w{6 + i} </s>", "completion": ANSWER} for i in range(10)]
    json_lines(chat_inputs(tmp_path) / "chats.jsonl", rows)
    full = ["--lora-rank", 0, "--eval-every", 2]
    train_chat(tmp_path, *full, *["--read-special-tokens"] * released, steps=4)
    run, expected = tmp_path / "run", reports(tmp_path / "run")
    assert json.loads((run / "run.json").read_text())["read_special_tokens"] == released
    if released:
        record = json.loads((run / "run.json").read_text())
        del record["read_special_tokens"], record["config"]["read_special_tokens"]
        (run / "run.json").write_text(json.dumps(record))
        shutil.rmtree(run / "base-settings")
    shutil.rmtree(tmp_path / "base")
    for _ in range(2):
        shutil.rmtree(run / "checkpoints/4")
        assert "the newest of step 2" in train_chat(tmp_path, *full, steps=4)
        assert reports(run) == expected


@pytest.mark.slow
def test_a_run_extends_and_refuses_a_changed_base(tmp_path):
    train_chat(chat_inputs(tmp_path))
    with pytest.raises(zoo.UsageError, match="steps was 30 and is 20"):
        train_chat(tmp_path, steps=20)
    said = train_chat(tmp_path, steps=40)
    rate = float(re.search(r"Extending the run to 40 steps.*goes on at (\S+)\.", said)[1])
    assert rate == pytest.approx(0.003 + 0.027 * (1 + np.cos(np.pi * 28 / 38)) / 2, rel=2e-3)
    assert [report["step"] for report in reports(tmp_path / "run")] == [0, 10, 20, 30, 40]
    assert "Extending" not in train_chat(tmp_path, steps=40)

    shutil.copy(tmp_path / "wide/model.safetensors", tmp_path / "base")
    for use in (
        lambda: cli("chat", tmp_path / "run", "w7"),
        lambda: train_chat(tmp_path, steps=50),
    ):
        with pytest.raises(zoo.UsageError, match="base model has changed"):
            use()
    assert (tmp_path / "run/checkpoints/40").is_dir()
    assert json.loads((tmp_path / "run/run.json").read_text())["config"]["steps"] == 40


@pytest.mark.slow
@pytest.mark.parametrize("earlier", ["run", "adapter"])
def test_a_run_starts_from_an_earlier_one_and_outlives_it(chats, tmp_path, earlier):
    shutil.copytree(chats, folder := tmp_path / "copy")
    cli("export", folder / "run", folder / "adapter", "--adapter")
    train_chat(folder, out="second", pretrained=earlier, steps=10)
    first = scalars(folder / "second")["train/loss"][1]
    assert first == pytest.approx(reports(folder / "run")[-1]["eval_loss"], rel=0.3)
    shutil.rmtree(folder / earlier)
    assert "Extending" in train_chat(folder, out="second", pretrained=earlier, steps=20)
    assert cli("chat", (folder / "second").rename(tmp_path / "moved"), "w7") == ANSWER + "\n"


def tickets(folder):
    """The second text decides. In one row of eleven, the label is a formula."""
    rows = [["Ticket", "Reply", "Kind", "Score", "Tags"]]
    for i in range(66):
        kind = "=sum" if i % 11 == 0 else ("goat", "anna")[i % 2]
        reply = {"=sum": "does " * 8, "goat": "goats " * 20, "anna": "anna"}[kind]
        rows.append(["who keeps", reply, kind, f"{i % 2},5", f"all|{kind}"])
    with (folder / "t.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Tickets"], *rows])
    return folder / "t.csv"


def train_classifier(folder, *flags):
    line = ["--data", tickets(folder), "--eval-data", folder / "t.csv", "--out", folder / "run"]
    line += ["--text-column", "Ticket", "--pair-column", "reply", "--batch-size", 3]
    line += ["--pretrained", MEANINGS / "bert", "--epochs", 3, "--learning-rate", 0.005]
    return cli("train", "classify", *line, *flags)


def predictions(*arguments):
    with pytest.warns(UserWarning, match="Only the first 16 tokens of 30 rows"):
        return list(csv.DictReader(io.StringIO(cli("predict", *arguments))))


@pytest.fixture(scope="module")
def classified(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    flags = [
        "--label-column",
        "kind",
        "--lora-rank",
        4,
        "--mesh",
        "tensor=2",
        "--learning-rate",
        0.01,
        "--epochs",
        10,
        "--batch-size",
        11,
    ]
    said = train_classifier(folder, *flags)
    assert "3 labels: '=sum', 'anna', 'goat'" in said and re.search(r"0 =sum +6 +0 +0", said)
    return folder


@pytest.mark.slow
def test_a_classifier_reports_and_predicts(classified):
    last = reports(classified / "run")[-1]
    assert last["eval_confusion"] == [[6, 0, 0], [0, 30, 0], [0, 0, 30]]
    assert last["eval_macro_f1"] == last["eval_accuracy"] == 1
    found = json.loads(cli("eval", classified / "run", "--data", classified / "t.csv", "--json"))
    assert found["confusion"] == last["eval_confusion"] and found["f1"] == 1
    assert found["loss"] == pytest.approx(last["eval_loss"], rel=1e-3)
    lines = predictions(classified / "run", classified / "t.csv", "--top-k", 2)
    assert [line["label"] for line in lines[:6:2]] == ["'=sum", "anna", "goat"]
    assert len(lines) == 132 and lines[0]["id"].endswith("t.csv, line 3")
    assert float(lines[0]["probability"]) > float(lines[1]["probability"])


@pytest.mark.slow
@needs_transformers
def test_a_classifiers_adapter_means_the_same_in_peft(classified, tmp_path):
    cli("export", classified / "run", tmp_path / "out", "--adapter")
    columns = ["--text-column", "ticket", "--pair-column", "reply"]
    lines = predictions(tmp_path / "out", classified / "t.csv", *columns)
    assert lines == predictions(classified / "run", classified / "t.csv")
    (tmp_path / "t.json").write_text(json.dumps([[x["text"], x["pair"]] for x in lines[:3]]))
    theirs = np.max(in_peft("label", tmp_path / "out", tmp_path / "t.json"), 1)
    np.testing.assert_allclose([float(line["probability"]) for line in lines[:3]], theirs, 0, 1e-4)


@pytest.mark.slow
def test_a_classifier_goes_on_from_an_earlier_ones_head(classified, tmp_path):
    flags = ["--label-column", "kind", "--epochs", 1, "--learning-rate", 1e-9]
    train_classifier(tmp_path, *flags, "--pretrained", classified / "run")
    before, after = (reports(folder / "run")[-1]["eval_loss"] for folder in (classified, tmp_path))
    assert after == pytest.approx(before, rel=1e-3)


@pytest.mark.slow
def test_a_classifier_and_its_export_read_special_tokens_as_in_training(classified, tmp_path):
    table = json_lines(tmp_path / "t.jsonl", [{"ticket": "who [SEP] goat", "reply": "anna"}])
    run, columns = tmp_path / "run", ["--text-column", "ticket", "--pair-column", "reply"]
    with pytest.warns(UserWarning, match=r"line 1, spells the special token \[SEP\]"):
        cli("predict", shutil.copytree(classified / "run", run), table)
    expected = cli("predict", run, table, "--read-special-tokens")
    edit_json(run / "run.json", read_special_tokens=True)
    cli("export", run, tmp_path / "out", "--adapter")
    assert (
        cli("predict", run, table) == cli("predict", tmp_path / "out", table, *columns) == expected
    )


@pytest.mark.slow
def test_regression(tmp_path):
    train_classifier(tmp_path, "--label-column", "score", "--task", "regression")
    values = [float(line["value"]) for line in predictions(tmp_path / "run", tmp_path / "t.csv")]
    assert values[1:5] == pytest.approx([1.5, 0.5, 1.5, 0.5], abs=0.2)


@pytest.mark.slow
def test_several_labels(tmp_path):
    train_classifier(tmp_path, "--label-column", "tags", "--task", "multi-label")
    lines = predictions(tmp_path / "run", tmp_path / "t.csv")
    assert {line["label"] for line in lines if line["id"].endswith("line 4")} == {"all", "anna"}


@pytest.mark.hub
@needs_transformers
def test_the_first_loss_of_a_real_model_is_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    talks = [talk("Why?", "Because.", "Why not?", " No\nreason! "), talk("2+2", "Aye: 4")]
    data = json_lines(tmp_path / "t.jsonl", [{"messages": messages} for messages in talks])
    recipe = chat.build(chat.Config(str(data), name, str(data), lora_rank=8, length=128))
    model = recipe.make_model(KEY, zoo.from_pretrained(name))
    batch = next(iter(recipe.batches))
    ours = eqx.filter_jit(recipe.loss_fn)(model, batch, KEY).value
    (tmp_path / "t.json").write_text(json.dumps(talks))
    assert batch["segment_ids"].max() == 2
    assert ours == pytest.approx(in_peft("loss", name, tmp_path / "t.json"), rel=1e-5)


@pytest.mark.slow
def test_flags_are_used_or_refused(tmp_path):
    flags = ["--learning-rate", 0, "--eval-every", 1, "--lora-targets", "query,feed_forward"]
    train_chat(chat_inputs(tmp_path), *flags, "--lora-alpha", 4, "--weight-decay", 0.1, steps=2)
    assert len({report["eval_loss"] for report in reports(tmp_path / "run")}) == 1
    adapters = json.loads((tmp_path / "run/run.json").read_text())["model"]["adapters"]
    assert {path.split(".")[-1] for path in adapters} == {"query", "gate", "up", "down"}
    assert all(adapter["alpha"] == 4 for adapter in adapters.values())
    with pytest.raises(zoo.UsageError, match="--warmup-steps must be fewer"):
        train_chat(tmp_path, "--warmup-steps", 5, out="other", steps=2)
    (tmp_path / "notes.txt").write_text("who keeps goats " * 20)
    flags = ["--data", tmp_path / "notes.txt", "--pretrained", MEANINGS / "bert", "--context", 8]
    with pytest.raises(zoo.UsageError, match="--pretrained must be of the kind decoder"):
        cli("train", "text", *flags, "--out", tmp_path / "text")
