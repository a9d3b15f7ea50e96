"""The bytes that each token adds to a text. One may be a part of a character."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# A byte-level vocabulary spells these bytes as themselves, and the rest as characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(x): x for x in _PRINTABLE} | {chr(256 + i): x for i, x in enumerate(_OTHERS)}


def bytes_of_tokens(
    parsed: Mapping[str, Any], count: int, decode: Callable[[Sequence[int]], str]
) -> list[bytes]:
    """`parsed` is a tokenizer.json."""
    pieces = parsed["model"]["vocab"]
    if not isinstance(pieces, dict):
        pieces = {piece: number for number, (piece, _) in enumerate(pieces)}
    is_byte_level = '"ByteLevel"' in json.dumps(parsed.get("decoder"))
    before = pieces.get("a", max(pieces.values()))  # a decoder drops a text's first space
    found, skipped = [b""] * count, len(decode([before]))
    for piece, token in pieces.items():
        if is_byte_level and _BYTES.keys() >= set(piece):
            found[token] = bytes(map(_BYTES.__getitem__, piece))
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece):
            found[token] = bytes.fromhex(piece[3:5])
        else:
            found[token] = decode([before, token])[skipped:].encode()
    for added in parsed.get("added_tokens") or []:
        found[added["id"]] = added["content"].encode()
    return found
