"""Runs against a storage emulator. test_buckets.py starts this where there is only loopback."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from etils import epath

import zoo
from tests.helpers import TINY, assert_equal, cli
from tests.runs.emulator import ADDRESS
from tests.runs.test_fine_tuning import ANSWER, chat_inputs
from zoo._base import lock as lease
from zoo._checkpoint import lock
from zoo._checkpoint.folder import steps_in


def check(folder):
    bucket = epath.Path("gs://bucket")
    for file in [folder / "chats.jsonl", *(folder / "base").iterdir()]:
        (bucket / file.relative_to(folder).as_posix()).write_bytes(file.read_bytes())
    line = ["train", "chat", "--data", "gs://bucket/chats.jsonl", "--length", 24, "--steps", 40]
    line += ["--pretrained", "gs://bucket/base", "--lora-rank", 8, "--learning-rate", 0.03]
    line += ["--eval-every", 8]
    cli(*line, "--out", folder / "local")

    run = bucket / "run"
    command = [sys.executable, "-m", "zoo", *map(str, line), "--out", str(run)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        try:
            while not (steps_in(run / "checkpoints") and (run / "checkpoints/16").exists()):
                assert first.poll() is None
                time.sleep(0.02)
        finally:
            first.send_signal(signal.SIGKILL)  # while the second checkpoint is being written
    assert steps_in(run / "checkpoints")[-1] < 40
    with mock.patch.object(lease, "_LASTS", 1.0):  # rather than wait for the dead run's lease
        assert "Resuming" in cli(*line, "--out", run)
    metrics = [(path / "metrics.jsonl").read_text() for path in (run, folder / "local")]
    assert metrics[0] == metrics[1]
    assert steps_in(run / "checkpoints") == steps_in(folder / "local/checkpoints")
    assert list((run / "tensorboard").iterdir()) and (run / "curves.png").exists()

    with lock.locked(run), pytest.raises(zoo.UsageError, match="in use by another live run"):
        cli(*line, "--out", run)

    cli("export", run, "gs://bucket/export")
    cli("export", folder / "local", folder / "export")
    assert_equal(zoo.from_pretrained("gs://bucket/export"), zoo.from_pretrained(folder / "export"))
    assert cli("chat", "gs://bucket/export", "w7") == ANSWER + "\n"
    assert not list(Path().glob("gs:*"))


def check_neighbours():
    """Whatever else is in the bucket stays, and a checkpoint's name is not taken from it."""
    bucket, model = epath.Path("gs://bucket"), {"w": np.arange(4.0, dtype="f")}
    theirs = ["project/data/a.csv", "project/007/a", "project/.lock", "years/2024/arrays/a.npy"]
    theirs += ["model/notes/a.txt", "model/README.md", "model/.partial/mine.txt"]
    for name in theirs:
        (bucket / name).write_text("mine")
    with mock.patch.object(lease, "_SETTLES", 0):
        zoo.save_checkpoint(bucket / "project/phase1", model)
        for _ in range(2):
            zoo.save_checkpoint(bucket / "project", model, keep=1)
        zoo.save_checkpoint(bucket, model)
        with pytest.raises(zoo.UsageError, match="2024 is not a checkpoint"):
            zoo.save_checkpoint(bucket / "years", model)
        with pytest.raises(zoo.UsageError, match=r"has a \* in it"):
            zoo.save_checkpoint("gs://bucket/pro*", model)
        left = {path.name for path in (bucket / "project").iterdir()}
        assert left == {"data", "007", ".lock", "phase1", "1"}
        assert_equal(zoo.load_checkpoint(bucket / "project/phase1", model), model)

        old, new = (zoo.from_pretrained(TINY / name) for name in ("llama", "gpt2"))
        zoo.save_pretrained(old, bucket / "model", max_file_bytes=30_000)
        (bucket / "model/tokenizer.json").write_text("the former model's")
        with (
            mock.patch.object(type(bucket), "replace", side_effect=ConnectionError),
            pytest.raises(ConnectionError),
        ):
            zoo.save_pretrained(new, bucket / "model")
        assert_equal(zoo.from_pretrained(bucket / "model"), new)
        zoo.save_pretrained(new, bucket / "model")
    left = {path.name for path in (bucket / "model").iterdir()} - {"notes", "README.md", ".partial"}
    assert left == {"config.json", "model.safetensors", "former-1"}
    assert (bucket / "model/former-1/tokenizer.json").exists()
    assert [(bucket / name).read_text() for name in theirs] == ["mine"] * len(theirs)


def wait_for(server):
    while True:
        assert server.poll() is None
        with socket.socket() as probe:
            if probe.connect_ex(ADDRESS) == 0:
                return
        time.sleep(0.1)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "it needs a namespace of its own"
    with subprocess.Popen([sys.executable, "-m", "tests.runs.emulator"]) as server:
        try:
            wait_for(server)
            check(chat_inputs(Path(sys.argv[1])))
            check_neighbours()
        finally:
            server.kill()
