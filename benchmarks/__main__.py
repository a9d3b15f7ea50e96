"""Times zoo and its peers in turns, checks that they agree, and prints a table."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS, Workload
from zoo._analysis.collectives import collectives_in
from zoo._analysis.hlo import Module

Round = dict[str, Any]


@dataclasses.dataclass
class Results:
    """Each contender's rounds, of which the first includes compilation; or why it has none."""

    rounds: dict[str, list[Round]] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)


def find_backend() -> str:
    """Asks another process, since this one would keep the chips."""
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(probe, text=True).strip()


def environment_for(backend: str) -> dict[str, str]:
    """The same for every contender."""
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the workers share a GPU's memory
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # glibc keeps freed memory, as zoo.use_cpu_devices would arrange for zoo alone.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**62),
    }
    # As PyTorch's is. CPUs compute in float32 anyway, and the setting slows JAX 0.12.2 there.
    if backend != "cpu":
        environment["JAX_DEFAULT_MATMUL_PRECISION"] = "float32"
    return environment | dict(os.environ)


def measure(
    contenders: tuple[str, ...],
    workload: Workload,
    pythons: dict[str, str],
    environment: dict[str, str],
    rounds: int,
    results: Results,
) -> None:
    with contextlib.ExitStack() as stack:
        workers: dict[str, Any] = {}
        for contender in contenders:
            name = contender.partition(".")[2]
            python = pythons.get(name.split("_")[0], pythons["peers"])
            worker: Any = subprocess.Popen(
                [python, "-m", "benchmarks.worker", contender, json.dumps(workload.arguments)],
                cwd=Path(__file__).parent.parent,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(worker)
            answer = json.loads(worker.stdout.readline() or '{"failed": "its process ended"}')
            if "failed" in answer:
                results.failures[name] = f"could not start: {answer['failed']}"
            else:
                workers[name], results.rounds[name] = worker, []
        for _ in range(rounds + 1):
            for name, worker in list(workers.items()):
                print(file=worker.stdin, flush=True)
                if line := worker.stdout.readline():
                    results.rounds[name].append(json.loads(line))
                else:
                    results.failures[name] = "died in a round"
                    del workers[name], results.rounds[name]


def note_on(result: Round) -> str:
    """The contender's own note, and the bytes in its collectives, by one reader for all."""
    notes = [result["note"]] if "note" in result else []
    if "hlo" in result:
        found = collectives_in(Module(result["hlo"]), result["mesh"], [""] * 10_000)
        notes.append(f"{sum(c.bytes for c in found) / 2**20:.1f} MiB moved")
    return ", ".join(notes)


def print_table(workload: Workload, results: dict[str, list[Round]]) -> bool:
    """False if a contender computed something else than the first."""
    print("| | median s | range | ratio | compile s | peak MiB | check | note |")
    print("|---|---|---|---|---|---|---|---|")
    agree, first = True, next(iter(results.values()))
    for name, rounds in results.items():
        times = [r["seconds"] for r in rounds[1:]]
        ratios = [r["seconds"] / f["seconds"] for r, f in zip(rounds[1:], first[1:], strict=True)]
        same = all(
            math.isclose(r["check"], f["check"], rel_tol=workload.tolerance)
            for r, f in zip(rounds, first, strict=True)
        )
        agree &= same
        print(
            f"| {name} | {statistics.median(times):.3g} | {min(times):.3g} to {max(times):.3g} "
            f"| {statistics.median(ratios):.2f} "
            f"| {rounds[0]['seconds'] - statistics.median(times):.1f} "
            f"| {rounds[-1]['peak'] / 2**20:.0f} | {rounds[-1]['check']:.6g}"
            f"{'' if same else ' DIFFERS'} | {note_on(rounds[-1])} |",
            flush=True,
        )
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--torch", help="the Python that has PyTorch, if that is another")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--apart", action="store_true", help="one process at a time, not in turns; on a TPU, always"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    pythons = {"zoo": sys.executable, "peers": os.path.abspath(arguments.peers)}
    pythons["torch"] = os.path.abspath(arguments.torch or arguments.peers)
    backend, faults = find_backend(), []
    for title in arguments.workloads or WORKLOADS:
        workload, results = WORKLOADS[title], Results()
        groups = [workload.contenders]
        if arguments.apart or backend == "tpu":
            groups = [(contender,) for contender in workload.contenders]
        for group in groups:
            measure(group, workload, pythons, environment_for(backend), arguments.rounds, results)
        print(f"\n{title}\n")
        if workload.contenders[0].partition(".")[2] not in results.rounds:
            faults.append(f"{title} was not measured.")
        elif not print_table(workload, results.rounds):
            faults.append(f"In {title}, contenders computed different results.")
        for name, reason in results.failures.items():
            print(f"{name} {reason}", flush=True)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
