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

ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the workers share a GPU's memory
    "JAX_DEFAULT_MATMUL_PRECISION": "float32",  # as PyTorch's is, on accelerators too
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def on_tpu() -> bool:
    """Asks another process, since this one would keep the chips."""
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(probe, text=True).strip() == "tpu"


def measure(
    workload: Workload, pythons: dict[str, str], rounds: int
) -> dict[str, list[dict[str, Any]]]:
    """Each contender's rounds. The first includes compilation."""
    with contextlib.ExitStack() as stack:
        workers: dict[str, Any] = {}
        for name in workload.contenders:
            python = pythons.get(name.split("_")[0], pythons["peers"])
            command = [python, "-m", "benchmarks.worker", f"benchmarks.{workload.module}", name]
            worker: Any = subprocess.Popen(
                [*command, json.dumps(workload.arguments)],
                cwd=Path(__file__).parent.parent,
                env={**ENVIRONMENT, **os.environ},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(worker)
            if worker.stdout.readline():
                workers[name] = worker
            elif worker.wait() != 3:  # 3: too few devices, which the worker has said
                sys.exit(f"{name} failed to start.")
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in workers}
        for _ in range(rounds + 1):
            for name, worker in workers.items():
                print(file=worker.stdin, flush=True)
                results[name].append(
                    json.loads(worker.stdout.readline() or sys.exit(f"{name} died."))
                )
    return results


def report(title: str, workload: Workload, results: dict[str, list[dict[str, Any]]]) -> bool:
    """Prints a table. False if a contender computed something else than the first."""
    print(f"\n{title}\n\n| | median s | range | ratio | compile s | peak MiB | check |")
    print("|---|---|---|---|---|---|---|")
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
            f"{'' if same else ' DIFFERS'} {rounds[-1].get('note', '')}|",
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
    agree, apart = True, arguments.apart or on_tpu()
    for name in arguments.workloads or WORKLOADS:
        workload, results = WORKLOADS[name], {}
        for group in [(one,) for one in workload.contenders] if apart else [workload.contenders]:
            part = dataclasses.replace(workload, contenders=group)
            results |= measure(part, pythons, arguments.rounds)
        if results:
            agree &= report(name, workload, results)
    sys.exit(0 if agree else "Some contenders computed different results.")


if __name__ == "__main__":
    main()
