"""Real checkpoints, beside sentence-transformers, trl and transformers' pipeline."""

import csv
import io
import json

import equinox as eqx
import numpy as np
import pytest
from scipy.io import wavfile

import zoo
from tests.files import edit_json, json_lines
from tests.helpers import cli, in_transformers, needs_transformers

pytestmark = [pytest.mark.hub, needs_transformers]
TEXTS = [
    "Angela Merkel met Jean-Luc O'Brien of the U.S. Navy in Saint-Étienne, on Friday.",
    "  Zoë Kravitz flew from 北京 to New York City (with Lufthansa)!",
    "No names here",
]


def theirs(*arguments):
    return in_transformers(*arguments, script="reference_tasks.py")


@pytest.mark.filterwarnings("ignore:At most the first")
def test_vectors_in_and_out(tmp_path):
    name, out = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "out"
    (file := tmp_path / "texts.txt").write_text("\n".join([*TEXTS, TEXTS[0] * 30]))
    data = json_lines(tmp_path / "pairs.jsonl", [{"query": x[:9], "document": x} for x in TEXTS])
    flags = "--steps", 2, "--lora-rank", 2, "--length", 24, "--query-prompt", "find: "
    cli("train", "embed", "--data", data, "--pretrained", name, *flags, "--out", tmp_path / "run")
    cli("export", tmp_path / "run", out)
    cli("export", out, other := tmp_path / "other")
    poolings = ["lasttoken", "cls", "max", "weightedmean", "mean_sqrt_len_tokens"]
    edit_json(other / "1_Pooling/config.json", pooling_mode=poolings, include_prompt=False)
    expected = theirs("vectors", file, name, out, other)
    for i, model in enumerate([name, tmp_path / "run", other]):
        for j, kind in enumerate(["query", "document"]):
            cli("embed", model, file, "--prompt-name", kind, "--out", tmp_path / f"{i}{j}.npy")
            np.testing.assert_allclose(np.load(tmp_path / f"{i}{j}.npy"), expected[i][j], 0, 1e-5)


def test_spans(tmp_path):
    (file := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    expected = theirs("spans", file, "dslim/bert-base-NER")
    found = list(csv.DictReader(io.StringIO(cli("predict", "dslim/bert-base-NER", *TEXTS))))
    assert len(expected) > 6
    assert [[x["label"], int(x["start"]), int(x["end"])] for x in found] == [
        x[:3] for x in expected
    ]
    assert [float(x["probability"]) for x in found] == pytest.approx(
        [x[3] for x in expected], abs=2e-4
    )


def test_the_loss_and_gradient_of_preferences(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    before, tokenizer = zoo.from_pretrained(name), zoo.data.Tokenizer.from_pretrained(name)
    model = eqx.tree_at(lambda m: m.norm.weight, before, 1.2 * before.norm.weight)
    zoo.save_pretrained(model, tmp_path / "model")
    rows = [
        {
            column: [{"role": "user" if column == "prompt" else "assistant", "content": text}]
            for column, text in zip(
                ("prompt", "chosen", "rejected"), np.roll(TEXTS, i).tolist(), strict=True
            )
        }
        for i in range(2)
    ]
    expected = theirs(
        "preference", json_lines(tmp_path / "pairs.jsonl", rows), tmp_path / "model", name
    )
    batch = zoo.data.preferences(rows, tokenizer, 128)[np.arange(2)]
    batch |= eqx.filter_jit(zoo.losses.preference_reference)(before, batch)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(weight, model):
        return zoo.losses.preference(
            eqx.tree_at(lambda m: m.norm.weight, model, weight), batch, None
        ).value

    value, gradient = loss(model.norm.weight, model)
    assert abs(value - np.log(2)) > 0.01 and value == pytest.approx(expected[0], abs=1e-4)
    np.testing.assert_allclose(gradient, expected[1], 0, 1e-3 * np.abs(expected[1]).max())


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
def test_the_first_loss_of_an_encoder_decoder(name, tmp_path):
    rows, flags = [{"prompt": x, "completion": x[:9].strip()} for x in TEXTS], []
    if "whisper" in name:
        rows = [{"file_name": f"{i}.wav", "text": x.strip()} for i, x in enumerate(TEXTS)]
        flags = ["--language", "en"]
        for i, row in enumerate(rows):
            tone = np.sin(np.arange(16000) / (2 + i)) * np.hanning(16000)
            wavfile.write(tmp_path / row["file_name"], 16000, tone.astype("f4"))
    data, run = json_lines(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    flags += ["--data", data, "--eval-data", data, "--steps", 1, "--batch-size", 2]
    cli("train", "seq2seq", "--pretrained", name, *flags, "--mesh", "data=1", "--out", run)
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    assert first["eval_loss"] == pytest.approx(theirs("loss", data, name), abs=1e-4)
