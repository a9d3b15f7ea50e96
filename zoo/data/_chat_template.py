"""Rendering a checkpoint's chat template, with the settings that transformers gives Jinja."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from zoo._errors import UsageError

Messages = Sequence[Mapping[str, Any]]


def render(
    settings: Mapping[str, Any], messages: Messages, add_generation_prompt: bool, **variables: Any
) -> str:
    """`settings` are a tokenizer's."""
    import jinja2

    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if not template:
        raise UsageError(
            "This checkpoint has no chat template. Take one that was tuned to chat, which often "
            "has Instruct in its name, or put a chat_template.jinja into its folder."
        )
    special = {
        name: text
        for name, text in settings.items()
        if name.endswith("_token") and isinstance(text, str)
    }
    given = special | {"tools": None, "documents": None} | variables
    try:
        return _compiled(template).render(
            given, messages=messages, add_generation_prompt=add_generation_prompt
        )
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise UsageError(f"The checkpoint's chat template fails: {error}") from error


@functools.lru_cache(8)
def _compiled(template: str) -> Any:
    """A template is a stranger's program, so it runs in the sandbox."""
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
