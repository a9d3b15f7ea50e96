"""Rendering a checkpoint's chat template."""

import atexit
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from zoo._base import UsageError, interpreting
from zoo.data._text import renderer

Messages = Sequence[Mapping[str, Any]]

# Stands for a content. It is of Unicode's private use, so no template writes it.
MARK = "\ue000" * 8

_lock = threading.Lock()
_renderers: dict[int, subprocess.Popen[bytes]] = {}  # by process, since a fork must not share one


def render(settings: Mapping[str, Any], file: str | None, variables: dict[str, Any]) -> str:
    """`settings` are a tokenizer's, and `file` is where their template was read."""
    named = "The chat template" if file is None else f"The chat template in {file}"
    template = settings.get("chat_template")
    if isinstance(template, list):
        with interpreting(named):
            template = {each["name"]: each["template"] for each in template}
    if isinstance(template, dict):
        for_tools = template.get("tool_use") if variables.get("tools") is not None else None
        template = for_tools or template.get("default")
    if not template:
        raise UsageError(
            "This checkpoint has no chat template. Take one that was tuned to chat, which often "
            "has Instruct in its name, or put a chat_template.jinja into its folder."
        )
    if not isinstance(template, str):
        raise UsageError(f"{named} must be a text, but is {str(template)[:40]}.")
    special = {
        name: text
        for name, text in settings.items()
        if name.endswith("_token") and isinstance(text, str)
    }
    given = special | {"tools": None, "documents": None} | variables
    answer = _ask(pickle.dumps((template, given)))
    if "error" in answer:
        line = f" in line {answer['line']}" if answer.get("line") else ""
        raise UsageError(f"{named} fails{line}: {answer['error']}")
    return answer["text"]


def _ask(request: bytes) -> dict[str, Any]:
    with _lock:
        process: Any = _running_renderer()
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"%d\n" % len(request) + request)
                process.stdin.flush()
            if line := process.stdout.readline():
                return json.loads(line)
        except BaseException:  # such as Ctrl-C: the next request must not get this one's answer
            _stop_renderer()
            raise
        code = process.wait()
        _stop_renderer()
    if code == -signal.SIGPROF:
        return {"error": f"it takes more than {renderer.SECONDS} s, the limit for a template"}
    return {"error": f"the process that renders it has ended with the code {code}"}


def _running_renderer() -> subprocess.Popen[bytes]:
    if (process := _renderers.get(os.getpid())) is None or process.poll() is not None:
        _stop_renderer()
        line = [sys.executable, "-P", "-S", renderer.__file__, *map(os.fspath, sys.path)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # In a session of its own, it gets no Ctrl-C. It ends when its input does.
        process = _renderers[os.getpid()] = subprocess.Popen(line, start_new_session=True, **pipes)
    return process


@atexit.register
def _stop_renderer() -> None:
    if (process := _renderers.pop(os.getpid(), None)) is not None:
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
