"""Secrets are journaled as their `${NAME}`."""

import hashlib
from collections.abc import Iterable, Mapping
from urllib.parse import quote, quote_plus

from hames.journal.values import Json, encode

# Masking a shorter value would garble ordinary text that happens to contain it.
MIN_SECRET_CHARS = 6
# Enough to notice a change, and too few to confirm a guess.
FINGERPRINT_DIGITS = 4


class Secrets:
    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self._values = {name: value for name, value in (values or {}).items() if len(value) >= MIN_SECRET_CHARS}
        spellings = {
            spelling: name
            for name, value in self._values.items()
            for spelling in (value, quote(value, errors="replace"), quote_plus(value, errors="replace"))
        }
        # Longest first, since one secret may contain another.
        self._masks = [(text, f"${{{spellings[text]}}}") for text in sorted(spellings, key=len, reverse=True)]
        self._needles = {encode(text)[1:-1]: name for text, name in spellings.items()}

    def __bool__(self) -> bool:
        return bool(self._values)

    def appear_in(self, encoded: bytes) -> bool:
        for needle in self._needles:  # noqa: SIM110 - every event passes here, and any() takes three times as long
            if encoded.find(needle) >= 0:
                return True
        return False

    def found_in(self, value: Json) -> dict[str, str]:
        """The name and fingerprint of each secret that `value` holds."""
        body = encode(value) if self._needles else b""
        return {name: self._fingerprint(name) for needle, name in self._needles.items() if needle in body}

    def changed(self, found: Mapping[str, str]) -> list[str]:
        """Those of `found_in` that have another value by now, or none."""
        return [name for name, was in found.items() if name not in self._values or self._fingerprint(name) != was]

    def mask(self, value: Json) -> Json:
        return _replace(value, self._masks) if self._needles and self.appear_in(encode(value)) else value

    def unmask(self, value: Json, names: Iterable[str]) -> Json:
        """Put back the named secrets only: text that merely looks like `${NAME}` must not become one."""
        return _replace(value, [(f"${{{name}}}", self._values[name]) for name in names if name in self._values])

    def _fingerprint(self, name: str) -> str:
        return hashlib.sha256(encode(self._values[name])).hexdigest()[:FINGERPRINT_DIGITS]


def _replace(value: Json, pairs: list[tuple[str, str]]) -> Json:
    if isinstance(value, str):
        for old, new in pairs:
            value = value.replace(old, new)
        return value
    if isinstance(value, dict):
        return {_replace(key, pairs): _replace(item, pairs) for key, item in value.items()}
    return [_replace(item, pairs) for item in value] if isinstance(value, list) else value
