"""Real processes, really stopped."""

import json
import os
import pty
import resource
import signal
import socket
import subprocess
import sys
import time

import pytest

import zoo
from tests.helpers import assert_close, assert_equal, cli, command, mlp
from zoo._checkpoint.folder import steps_in

RECIPE = """
import dataclasses, os, time
import jax, numpy as np, optax, zoo

@dataclasses.dataclass(frozen=True)
class Config:
    rate: float = 0.1

class Source:
    def __len__(self):
        return 66

    def __getitem__(self, index):
        if "READS" in os.environ:
            with open(os.environ["READS"], "a") as file:
                print(index, file=file)
        return {"x": np.random.default_rng(index).standard_normal(64), "y": index % 4}

class Slow(Source):
    def __getitem__(self, index):
        time.sleep(float(os.environ.get("DELAY", 0)))
        return super().__getitem__(index)

def build(config):
    if "BUILDING" in os.environ:
        open(f"{os.environ['BUILDING']}{jax.process_index()}", "w").close()
        time.sleep(100)

    def loss(model, batch, key):
        return zoo.losses.classification(zoo.batched(model)(batch["x"], key=key), batch["y"])

    return zoo.Recipe(
        lambda key: zoo.models.MLP([64, 128, 4], dropout=0.1, key=key),
        loss,
        optax.sgd(config.rate, momentum=0.5),
        zoo.data.batches(Slow(), 8, epochs=6),
        zoo.data.batches([Source()[i] for i in range(13)], 8),
        checkpoint_seconds=float(os.environ.get("CLOCK", 300)),
    )
"""
MESH = ("--mesh", "data=2,fsdp=2")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "mine.py"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="module")
def whole(recipe):
    command("train", recipe, *MESH, "--out", recipe.parent / "whole")
    return recipe.parent / "whole"


@pytest.fixture
def launch(recipe, tmp_path):
    started = []

    def launch(*flags, **environment):
        line = [
            sys.executable,
            "-m",
            "zoo",
            "train",
            recipe,
            *MESH,
            "--out",
            tmp_path / "run",
            *flags,
        ]
        with (tmp_path / f"{len(started)}.log").open("w") as log:
            environment = {**os.environ, **environment}
            started.append(subprocess.Popen(line, stdout=log, stderr=log, env=environment))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()
    print(*(path.read_text() for path in sorted(tmp_path.glob("*.log"))))


def wait_for(process, run, pattern):
    deadline = time.monotonic() + 200
    while not list((run / "checkpoints").glob(pattern)):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


def weights(run):
    return zoo.load_checkpoint(run, mlp([64, 128, 4]))


def reports(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_run_survives_sigterm_kill_and_a_full_disk(recipe, whole, launch, tmp_path):
    run, again = tmp_path / "run", ("train", recipe, *MESH, "--out", tmp_path / "run")
    wait_for(process := launch(DELAY="0.01"), run, "9")
    process.send_signal(signal.SIGSTOP)  # so that it is still live, however slow the rival is
    assert "another live run" in command(*again, code=2)
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    assert process.wait(100) == 143
    assert "Stopped, and saved at step" in (tmp_path / "0.log").read_text()
    assert "rate was 0.1 and is 0.2" in command(*again, "--rate", "0.2", code=2)

    wait_for(process := launch(), run, "*tmp*/arrays*")  # in the middle of a save
    process.kill()
    process.wait()
    before = weights(run)

    process = launch()  # no file can grow past 20 kB
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    assert process.wait(200) == 2
    assert "Could not write a checkpoint" in (tmp_path / "2.log").read_text()
    assert_equal(weights(run), before)

    command(*again)
    assert_equal(weights(run), weights(whole))
    assert (run / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()
    assert sorted(path.name for path in (run / "checkpoints").glob("[0-9]*")) == ["36", "45", "54"]


@pytest.mark.slow
def test_a_run_saves_when_its_terminal_is_closed(recipe, whole, tmp_path):
    line = [sys.executable, "-m", "zoo", "train", recipe, *MESH, "--out", run := tmp_path / "run"]
    window, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    environment = os.environ | {"DELAY": "0.02", "TERM": "xterm"}
    with subprocess.Popen(line, env=environment, **streams) as process:
        os.close(terminal)
        while not (run / "checkpoints/9").exists():
            os.read(window, 2**16)  # the progress bar keeps writing
        os.close(window)
        process.send_signal(signal.SIGHUP)  # as the shell then does
        assert process.wait(100) == 129
    assert 9 < steps_in(run / "checkpoints")[-1] < 54
    cli("train", recipe, *MESH, "--out", run)
    assert_equal(weights(run), weights(whole))
    assert reports(run) == reports(whole)


def two_hosts(launch, tmp_path, *more, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", "2"]
    return [
        launch(
            *flags, *more, "--process-id", str(i), READS=str(tmp_path / f"reads{i}"), **environment
        )
        for i in range(2)
    ]


def assert_same_run(run, whole):
    assert_close(weights(run), weights(whole))
    assert reports(run) == [pytest.approx(report, rel=1e-5) for report in reports(whole)]


@pytest.mark.slow
def test_two_hosts_equal_one_and_each_reads_its_share(whole, launch, tmp_path):
    hosts = two_hosts(launch, tmp_path, CLOCK="0")  # only one of them reads its clock
    assert [host.wait(300) for host in hosts] == [0, 0]
    assert_same_run(tmp_path / "run", whole)
    for i in range(2):  # half of each full batch, both of a short one, and the evaluation set
        assert len((tmp_path / f"reads{i}").read_text().split()) == 6 * (32 + 2) + 13
    assert ["eval_loss" in (tmp_path / f"{i}.log").read_text() for i in range(2)] == [True, False]


@pytest.mark.slow
def test_two_hosts_stop_together_and_one_goes_on(recipe, whole, launch, tmp_path):
    run = tmp_path / "run"
    hosts = two_hosts(launch, tmp_path, DELAY="0.02")
    wait_for(hosts[0], run, "9")
    hosts[1].terminate()
    assert [host.wait(100) for host in hosts] == [143, 143]

    hosts = two_hosts(launch, tmp_path, DELAY="0.02")
    wait_for(hosts[0], run, "36")
    hosts[1].kill()
    assert hosts[0].wait(30) != 0

    command("train", recipe, "--mesh", "tensor=2", "--out", run)
    assert_same_run(run, whole)


@pytest.mark.slow
def test_sigterm_before_training_stops_a_host(launch, tmp_path):
    hosts = two_hosts(launch, tmp_path, BUILDING=str(tmp_path / "building"))
    while not (tmp_path / "building1").exists():
        assert hosts[1].poll() is None
        time.sleep(0.1)
    hosts[1].terminate()
    assert hosts[1].wait(20) == -signal.SIGTERM


@pytest.mark.slow
def test_hosts_plan_one_mesh_and_refuse_one_that_leaves_a_host_out(launch, tmp_path):
    hosts = two_hosts(launch, tmp_path, "--mesh", "data=1")
    assert 2 in [host.wait(100) for host in hosts]
    assert any("leaves host 1 without devices" in log.read_text() for log in tmp_path.glob("*.log"))
    assert [host.wait(300) for host in two_hosts(launch, tmp_path, "--mesh", "auto")] == [0, 0]
