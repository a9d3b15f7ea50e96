"""The program that renders chat templates, in a process of its own.

A template is a stranger's program. Jinja's sandbox keeps it from files and modules, but only a
process can be held to a time and a size, whatever the template does. This file imports nothing of
zoo's, so that it starts quickly.

It reads a pickled request at a time, and answers each with a line of JSON.
"""

import contextlib
import datetime
import functools
import json
import pickle
import resource
import signal
import sys
import traceback
from typing import Any

SECONDS = 1  # of a processor's time, for one rendering
MEMORY = 2**28  # bytes, beyond a multiple of the request's
_LONGEST = 2**20  # characters of the result, likewise
_MULTIPLE = 32


@functools.lru_cache(8)
def _compiled(template: str) -> Any:
    """With the settings that transformers gives Jinja."""
    import jinja2
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """Some templates put this tag around the assistant's text. It changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)


def _too_slow(*_: Any) -> None:
    raise TimeoutError(f"it takes more than {SECONDS} s, the limit for a template")


def _set_timers(seconds: float) -> None:
    """The first raises, and so gives a line. The second kills, also inside one long operation."""
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    signal.setitimer(signal.ITIMER_PROF, 1.5 * seconds)


def _answer(request: bytes) -> dict[str, Any]:
    room = _MULTIPLE * len(request)
    with contextlib.suppress(ValueError, OSError):  # there may be a lower limit, or no such thing
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY + room, hard))
    try:
        template, variables = pickle.loads(request)
        _set_timers(SECONDS)
        try:
            text = _compiled(template).render(variables)
        finally:
            _set_timers(0)
        if len(text) > _LONGEST + room:
            raise ValueError(f"it writes {len(text):,} characters, far more than it was given")
        return {"text": text}
    except Exception as error:
        reason = str(error)[:1000]
        if isinstance(error, MemoryError):
            reason = f"it needs more than {MEMORY >> 20} MiB, the limit for a template"
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>"]
        return {"error": reason, "line": lines[-1] if lines else getattr(error, "lineno", None)}


def main() -> None:
    sys.path[:] = sys.argv[1:]
    signal.signal(signal.SIGVTALRM, _too_slow)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _compiled("")  # imports Jinja before any timer runs
    while size := sys.stdin.buffer.readline():
        print(json.dumps(_answer(sys.stdin.buffer.read(int(size)))), flush=True)


if __name__ == "__main__":
    main()
