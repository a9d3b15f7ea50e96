"""The second release's run of every recipe answers as it did, and goes on as it would have."""

import csv
import io
import json
import shutil

import pytest

import zoo
from tests.fixtures import format_2, former_reading
from tests.helpers import cli, slow


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.unpack_archive(format_2.HERE / "format-2.zip", tmp_path)
    for file in tmp_path.glob("runs/*/run.json"):
        file.write_text(file.read_text().replace(format_2.FOLDER, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def cells(text):
    """With numbers as numbers, since another processor rounds them differently."""
    rows = csv.reader(io.StringIO(text))
    return [float(cell) if cell[:2] in ("0.", "1.") else cell for row in rows for cell in row]


def last_report(run):
    report = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    # That release's train_loss of a chat was a mean of batches, and not of their tokens.
    ends = ("eval_loss", "step") if "chat" in run.name else ("loss", "step")
    return {name: value for name, value in report.items() if name.endswith(ends)}


@pytest.mark.ci
@pytest.mark.parametrize("name", [x if x == "chat-lora" else slow(x) for x in format_2.RUNS])
def test_a_run_answers_and_resumes(folder, name):
    if answer := json.loads((folder / "answers.json").read_text()).get(name):
        assert cells(cli(*format_2.use(name))) == pytest.approx(cells(answer), abs=2e-4)
    expected = last_report(folder / "runs" / name)
    assert "Resuming from the checkpoints" in cli(*format_2.training(name))
    assert (folder / "runs" / name / "checkpoints" / str(expected["step"])).is_dir()
    assert last_report(folder / "runs" / name) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat", "copy-of-chat"])
def test_a_chat_run_exports_its_stop_token(folder, name):
    cli("export", folder / "runs" / name, "out")
    stored = json.loads((folder / "out/generation_config.json").read_text())
    assert stored["eos_token_id"] == [2, 22]


def test_its_data_is_read_as_it_was_before_the_readers_were_corrected(tmp_path):
    expected = json.loads((format_2.HERE / "former_reading.json").read_text())
    with zoo.data.reading_of_format(2):
        assert former_reading.checksums(tmp_path) == expected
