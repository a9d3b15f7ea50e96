"""Runs against a storage emulator. test_buckets.py starts this where there is only loopback."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from etils import epath

import zoo
from tests.helpers import assert_equal, cli
from tests.runs.emulator import ADDRESS
from tests.runs.test_fine_tuning import ANSWER, chat_inputs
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
    with mock.patch.object(lock, "_LASTS", 1.0):  # rather than wait for the dead run's lease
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
        finally:
            server.kill()
