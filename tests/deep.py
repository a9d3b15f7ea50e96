"""Runs the property tests at random, round after round, until the time is up or one fails.

    python -m tests.deep MINUTES [PYTEST ARGUMENTS...]

Each round has new processes, since thousands of compiled programs would exhaust the memory mappings
of one. A failure is kept in .hypothesis/, and tried first the next time.
"""

import os
import re
import subprocess
import sys
import time


def main():
    minutes, *arguments = sys.argv[1:]
    deadline, total = time.time() + 60 * float(minutes), 0
    environment = {**os.environ, "HYPOTHESIS_PROFILE": "deep", "ZOO_DEADLINE": str(deadline)}
    environment.setdefault("ZOO_DEPTH", "4")
    while time.time() < deadline:
        line = [sys.executable, "-m", "pytest", "-q", "tests/properties"]
        line += ["-m", "not slow and not deep", *arguments]
        done = subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True)
        drawn = re.search(r"^(\d+) examples drawn", done.stdout, re.M)
        total += int(drawn[1]) if drawn else 0
        print(f"{done.stdout}{total} examples have passed so far.\n", flush=True)
        if done.returncode:
            sys.exit(done.returncode)


if __name__ == "__main__":
    main()
