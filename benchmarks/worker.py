"""Runs one contender in a process of its own, one round for each line that it reads."""

import importlib
import json
import resource
import sys
import time


def main() -> None:
    module, function, arguments = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr
    rounds = getattr(importlib.import_module(module), function)(**json.loads(arguments))
    next(rounds)  # set-up, which is not timed
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = next(rounds)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        print(json.dumps({"seconds": seconds, "peak": peak, **result}), file=answers, flush=True)


if __name__ == "__main__":
    main()
