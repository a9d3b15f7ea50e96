"""Checks each planted fault and its repaired twin: python -m benchmarks.faults [-v] [WORD...]"""

import collections
import statistics
import sys
import time
import warnings

import zoo

zoo.use_cpu_devices(8)

from benchmarks.faults.catalogue import CASES, Case, points_at  # noqa: E402

COLUMNS = ("Planted", "Caught", "Layer named", "Exact line", "Twins passed")


def failure_of(case: Case, fault: str) -> zoo.testing.Mismatch | None:
    try:
        case.check(fault)
    except zoo.testing.Mismatch as mismatch:
        return mismatch
    return None


def main(arguments: list[str]) -> None:
    warnings.simplefilter("ignore", zoo.ShardingWarning)
    words = [word for word in arguments if word != "-v"]
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    seconds = []
    for case in CASES:
        if words and not any(word in case.name for word in words):
            continue
        start = time.perf_counter()
        mismatch = failure_of(case, case.fault)
        seconds.append(time.perf_counter() - start)
        accused = failure_of(case, "")
        is_named = mismatch is not None and mismatch.layer == case.layer
        is_exact = mismatch is not None and points_at(mismatch, case.fault)
        found = dict(
            zip(COLUMNS, (True, bool(mismatch), is_named, is_exact, not accused), strict=True)
        )
        for row in (case.kind, "All"):
            totals[row].update(found)
        missed = ", ".join(column for column, holds in found.items() if not holds)
        print(f"{case.name}: {seconds[-1]:.1f} s. {missed and 'Not: ' + missed}", flush=True)
        if "-v" in arguments or missed:
            print(mismatch, accused or "", "", sep="\n")
    print("\n| Kind | " + " | ".join(COLUMNS) + " |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for kind in sorted(totals, key=lambda kind: (kind == "All", kind)):
        print(f"| {kind} | " + " | ".join(f"{totals[kind][c]:d}" for c in COLUMNS) + " |")
    print(f"\nA failure took {statistics.median(seconds):.0f} s, at most {max(seconds):.0f} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
