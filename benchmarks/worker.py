"""Runs one contender in a process of its own, one round for each line that it reads.

It answers with lines of JSON: first `{}`, or `{"failed": reason}`; then each round's result.
"""

import importlib
import json
import resource
import sys
import time


def main() -> None:
    contender, arguments = sys.argv[1:]
    module, _, function = contender.partition(".")
    answers, sys.stdout = sys.stdout, sys.stderr
    try:
        start_contender = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        rounds = start_contender(**json.loads(arguments))
        next(rounds)  # set-up, which is not timed
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        print(json.dumps({"failed": reason}), file=answers, flush=True)
        return
    print("{}", file=answers, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = next(rounds)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        print(json.dumps({"seconds": seconds, "peak": peak, **result}), file=answers, flush=True)


if __name__ == "__main__":
    main()
