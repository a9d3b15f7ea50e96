"""The tokens with which a Whisper's transcript begins: its language and its task."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from zoo._base import UsageError, first_few

# A checkpoint may spell its language out.
_LANGUAGES = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian,
bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, ca valencian, cs czech,
cy welsh, da danish, de german, el greek, en english, es castilian, es spanish, et estonian,
eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa,
haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian, ht haitian creole, hu hungarian,
hy armenian, id indonesian, is icelandic, it italian, ja japanese, jw javanese, ka georgian,
kk kazakh, km khmer, kn kannada, ko korean, la latin, lb letzeburgesch, lb luxembourgish,
ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam,
mn mongolian, mr marathi, ms malay, mt maltese, my burmese, my myanmar, ne nepali, nl dutch,
nl flemish, nn nynorsk, no norwegian, oc occitan, pa panjabi, pa punjabi, pl polish, ps pashto,
ps pushto, pt portuguese, ro moldavian, ro moldovan, ro romanian, ru russian, sa sanskrit,
sd sindhi, si sinhala, si sinhalese, sk slovak, sl slovenian, sn shona, so somali, sq albanian,
sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai,
tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese,
yi yiddish, yo yoruba, yue cantonese, zh chinese, zh mandarin
"""
_CODES = {name: code for code, name in (x.split(maxsplit=1) for x in _LANGUAGES.strip().split(","))}


def writes_transcripts(settings: Mapping[str, Any]) -> bool:
    return "no_timestamps_token_id" in settings


def opening_of(
    settings: Mapping[str, Any], start: int, rows: int, detect: Callable[[list[int]], Any]
) -> Any:
    """`detect` gives each row's likeliest of some tokens, as the first after the `start`."""
    forced = dict(settings["forced_decoder_ids"] or [])
    columns = [start]
    if settings.get("is_multilingual", "lang_to_id" in settings):
        languages = {name.strip("<|>"): token for name, token in settings["lang_to_id"].items()}
        if (asked := settings["language"]) is not None:
            columns.append(_chosen("language", _code(asked), languages))
        elif forced.get(1) in languages.values():
            columns.append(forced[1])
        else:
            columns.append(detect(list(languages.values())))
        tasks = settings["task_to_id"]
        is_forced = asked is None and settings["task"] is None and forced.get(2) in tasks.values()
        task = settings["task"] or "transcribe"
        columns.append(forced[2] if is_forced else _chosen("task", task, tasks))
    elif _code(settings["language"] or "en") != "en" or settings["task"] == "translate":
        raise UsageError("This model knows only English. Leave out the language and the task.")
    columns.append(settings["no_timestamps_token_id"])
    return jnp.stack([jnp.broadcast_to(np.int32(0) + x, rows) for x in columns], 1)


def _code(language: Any) -> str:
    name = str(language).strip("<|>").lower()
    return _CODES.get(name, name)


def _chosen(what: str, name: str, tokens: Mapping[str, int]) -> int:
    if name not in tokens:
        raise UsageError(f"This model has no {what} {name!r}, but {first_few(tokens, 100)}.")
    return tokens[name]
