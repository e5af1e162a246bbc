"""Masking: a secret is stored as its `${NAME}`, and comes back exactly as it was. The tokens are a stored format.

- Only values are masked. Names, paths, permissions and other control fields are stored as they are.
- A token says how the secret was encoded, as in `${NAME|url}`, or which part survived a cut, as in `${NAME|first20}`.
- Text that only looks like a token has its `$` stored as `${$}`.
- A masked record lists, under `secrets`, the variables that each field holds. No other field is ever unmasked.
"""

import functools
import hashlib
import html
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias
from urllib.parse import quote, quote_plus

from hames.journal.values import Json, JsonObject, encode, is_file

MARKER = "secrets"
# Masking a shorter value would garble ordinary text that happens to contain it.
MIN_SECRET_CHARS = 6
# This many hex digits are enough to notice a changed value, and too few to confirm a guess.
FINGERPRINT_DIGITS = 4

_Change: TypeAlias = Callable[[str], str]

_ENCODINGS: dict[str, _Change] = {
    "url": functools.partial(quote, errors="replace"),
    "segment": functools.partial(quote, safe="", errors="replace"),
    "form": functools.partial(quote_plus, errors="replace"),
    "json": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "ascii": lambda text: json.dumps(text)[1:-1],
    "slashes": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "repr": lambda text: repr(text + '"')[1:-2],
    "quoted": lambda text: repr(text)[1:-1],
    "html": html.escape,
}
# A tool's result is JSON text inside a message, which is JSON text again inside a provider's raw reply.
_CHAINS = [(*first, *["json"] * nesting) for nesting in range(3) for first in [(), *((name,) for name in _ENCODINGS)]]
# The marks next to text that was cut short, by `shorten` or by the agents' `clip` and `page`.
_CUT_MARKS = re.compile(r"\.\.\.| \[\.\.\.\]|(?:\n|\\+n)\[Characters ")
_DOLLAR = "${$}"

_CONTROL_FIELDS = frozenset(
    {MARKER, "masked", "$blobs", "type", "kind", "id", "path", "wait", "mail", "status", "stop_reason", "effect"}
    | {"key", "shared", "usage", "took", "until", "hidden", "instant", "worker", "name", "version", "by", "via"}
    | {"sent_at", "permissions", "force", "data", "of", "shared_key", "spent"}
    | {"roles", "limits", "budgets", "parent", "versions", "model", "fork", "eval", "tags"}
)
_CONTROL_PARTS = {
    "request": ("tool", "signal"),
    "error": ("code", "path", "class"),
    "shown": ("tool", "signal", "permission", "schema", "key", "blocked_by", "child"),
}
# The keys and words in Hames's own values. They are never masked, even if a variable is set to "output".
_OWN_WORDS = frozenset(
    """args assistant attempts content content_type context defence description details display happened input_schema
    input_tokens max_tokens message messages output output_mode output_schema output_tokens problems provider raw_reply
    request request_id results status stop_reason system temperature tool_call_id tool_calls traceback waited
    approved comment budget backbone summaries opening request_at has_handles by_user recalled thread answer current
    recorded""".split()  # noqa: SIM905
)


class _Span(NamedTuple):
    start: int
    end: int
    name: str
    filters: tuple[str, ...]


class Secrets:
    """Masks and unmasks records. `public` variables are not masked, but are still restored in older records."""

    def __init__(self, variables: Mapping[str, str] | None = None, public: Collection[str] = ()) -> None:
        self._values = {name: value for name, value in (variables or {}).items() if len(value) >= MIN_SECRET_CHARS}
        self._spellings: dict[str, tuple[str, tuple[str, ...]]] = {}
        for chain in _CHAINS:
            for name, value in self._values.items():
                if name not in public:
                    self._spellings.setdefault(_spelled(value, chain), (name, chain))
        # The longest spelling is tried first, since one secret may contain another.
        self._whole = re.compile("|".join(map(re.escape, sorted(self._spellings, key=len, reverse=True))) or "(?!)")
        self._signs = {"...", "[Characters ", *(text[-MIN_SECRET_CHARS:] for text in self._spellings)}
        self._starts = {encode(text[:MIN_SECRET_CHARS])[1:-1] for text in self._spellings}
        self._ends = {encode(text[-MIN_SECRET_CHARS:])[1:-1] for text in self._spellings}
        self._has_public = any(name in public for name in self._values)

    def may_change(self, encoded: bytes) -> bool:
        """A quick test on a record's JSON. If it returns false, `mask` would leave the record unchanged."""
        return b"${" in encoded or self._may_hold(encoded)

    def mask(self, record: JsonObject, body: bytes = b"") -> JsonObject:
        """Return the form in which an event's data, or a record of the same shape, is stored. `body` is its JSON."""
        if not self.may_change(body := body or encode(record)):
            return record
        masked, marker = dict(record), dict[str, JsonObject]()
        for field in record.keys() - _CONTROL_FIELDS:
            if self._may_hold(encoded := encode(record[field])):
                masked[field], names = self._mask_field(field, record[field], has_lookalikes=b"${" in encoded)
                marker |= {field: {name: self._fingerprint(name) for name in sorted(names)}} if names else {}
        # An empty marker distinguishes this record from format 1, where any `${NAME}` may be a masked secret.
        return masked | {MARKER: dict(sorted(marker.items()))} if marker or b"${" in body else record

    def unmask(self, record: JsonObject, *, even_changed: bool = False) -> JsonObject:
        """The inverse of `mask`. A variable whose value has changed stays `${NAME}`, unless `even_changed` is set."""
        if MARKER not in record:
            return self._unmask_format_1(record, even_changed) if self._values else record
        clear = {field: value for field, value in record.items() if field != MARKER}
        for field in record[MARKER].keys() & record.keys():
            names = record[MARKER][field]
            restore = functools.partial(_unmask_text, _token_pattern(names), self._known(names, even_changed))
            clear[field] = _map_field(field, record[field], restore)
        return clear

    def changed(self, record: JsonObject, field: str) -> list[str]:
        """The variables masked in a stored record's field that have since changed or are no longer set."""
        names = record.get(MARKER, {}).get(field) or (field == "output" and record.get("masked")) or {}
        return sorted(names.keys() - self._known(names, even_changed=False).keys())

    def redact(self, value: Json) -> Json:
        """Replace every secret with a plain `${NAME}`. This cannot be undone, so use it only for logs and displays."""
        return _map_text(value, self._redact_text, ()) if self._spellings and self._may_hold(encode(value)) else value

    def is_split_at(self, text: str, position: int) -> bool:
        return any(span.start < position < span.end for span in self._spans(text))

    def same(self, recorded: Json, current: Json, changed: Collection[str] = ()) -> bool:
        """Whether two values are equal, treating `${NAME}` as equal to that variable's value.

        The old value of a `changed` variable is unknown, so its `${NAME}` matches any text.
        """
        if recorded == current:
            return True
        with_public = Secrets(self._values) if self._has_public else self
        recorded, current = with_public.redact(recorded), with_public.redact(current)
        return recorded == current or (bool(changed) and _fits(recorded, current, _token_pattern(changed)))

    def with_control_fields(self, record: JsonObject) -> JsonObject:
        """Restore the names, paths and permissions in a stored record, which format 1 masked along with values."""
        if MARKER in record:
            return record
        restored: JsonObject = {field: self.expand(record[field]) for field in ("name", "by", "via") if field in record}
        for field in (field for field in _CONTROL_PARTS if record.get(field)):  # A run's summary may have no error.
            parts = {part: self.expand(record[field][part]) for part in _CONTROL_PARTS[field] if part in record[field]}
            restored[field] = record[field] | parts
        return record | restored

    def expand(self, value: Json) -> Json:
        """Replace each `${NAME}` with its value. Use this only on what format 1 is known to have masked."""
        return _map_text(value, functools.partial(_expand_text, self._values), ())

    def _unmask_format_1(self, record: JsonObject, even_changed: bool) -> JsonObject:
        clear = self.with_control_fields(record)
        if names := clear.pop("masked", None):
            known = self._known(names, even_changed)
            if "output" in clear:
                clear["output"] = _map_text(clear["output"], functools.partial(_expand_text, known), ())
        return clear

    def _may_hold(self, encoded: bytes) -> bool:
        for end in self._ends:
            if encoded.find(end) >= 0:
                return True
        is_cut = bool(self._starts) and (b"..." in encoded or b"[Characters " in encoded)
        return is_cut and any(start in encoded for start in self._starts)

    def _text_may_hold(self, text: str) -> bool:
        """Whether the text has the end of a secret, or a mark that may stand beside a piece of one."""
        return any(map(text.__contains__, self._signs))

    def _known(self, names: Mapping[str, str], even_changed: bool) -> dict[str, str]:
        return {
            name: self._values[name]
            for name, fingerprint in names.items()
            if name in self._values and (even_changed or self._fingerprint(name) == fingerprint)
        }

    def _fingerprint(self, name: str) -> str:
        return hashlib.sha256(encode(self._values[name])).hexdigest()[:FINGERPRINT_DIGITS]

    def _mask_field(self, field: str, value: Json, *, has_lookalikes: bool) -> tuple[Json, set[str]]:
        """Return the masked value and the names of its secrets."""
        names: set[str] = set()

        def replace_secrets(text: str) -> str:
            may_hold = len(text) >= MIN_SECRET_CHARS and self._text_may_hold(text)
            return self._mask_text(text, names, None) if may_hold else text

        masked = _map_field(field, value, replace_secrets)
        if names and has_lookalikes:  # Only now is it known which text looks like a mask, so this takes a second pass.
            lookalike = re.compile(rf"\$(?=\{{(?:\$|{'|'.join(map(re.escape, names))}))")
            masked = _map_field(field, value, lambda text: self._mask_text(text, names, lookalike))
        return masked, names

    def _mask_text(self, text: str, names: set[str], lookalike: re.Pattern[str] | None) -> str:
        """The secrets that are found are added to `names`."""
        escape = functools.partial(lookalike.sub, _DOLLAR) if lookalike else str
        pieces, position = [], 0
        for span in self._spans(text):
            pieces += [escape(text[position : span.start]), _token(span.name, span.filters)]
            names.add(span.name)
            position = span.end
        return "".join([*pieces, escape(text[position:])])

    def _redact_text(self, text: str) -> str:
        for span in reversed(self._spans(text)):
            text = text[: span.start] + _token(span.name, ()) + text[span.end :]
        return text

    def _spans(self, text: str) -> list[_Span]:
        """Where `text` holds a secret or a piece of one, in order and without overlaps."""
        found = [_Span(*match.span(), *self._spellings[match[0]]) for match in self._whole.finditer(text)]
        found += [piece for mark in _CUT_MARKS.finditer(text) for piece in self._pieces_beside(text, *mark.span())]
        spans: list[_Span] = []
        for span in sorted(found, key=lambda span: (span.start, -span.end)):
            if not spans or span.start >= spans[-1].end:
                spans.append(span)
        return spans

    def _pieces_beside(self, text: str, mark_start: int, mark_end: int) -> Iterator[_Span]:
        """Find the start of a secret just before a cut mark, and the end of a secret just after it."""
        for spelling, (name, chain) in self._spellings.items():
            before = text[max(mark_start - len(spelling), 0) : mark_start]
            after = text[mark_end : mark_end + len(spelling)]
            sizes = range(len(spelling) - 1, MIN_SECRET_CHARS - 1, -1)
            if spelling[:MIN_SECRET_CHARS] in before:
                for size in (size for size in sizes if before.endswith(spelling[:size])):
                    yield _Span(mark_start - size, mark_start, name, (*chain, f"first{size}"))
            if spelling[-MIN_SECRET_CHARS:] in after:
                for size in (size for size in sizes if after.startswith(spelling[-size:])):
                    yield _Span(mark_end, mark_end + size, name, (*chain, f"last{size}"))


def shorten(text: str, limit: int) -> str:
    """Cut a text to `limit`. The dots show the cut, and let masking find a secret that was cut in two."""
    return text if len(text) <= limit else f"{text[:limit]}..."


def _token(name: str, filters: Iterable[str]) -> str:
    return f"${{{'|'.join((name, *filters))}}}"


def _token_pattern(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"\$\{{(?:\$|({'|'.join(map(re.escape, names))})((?:\|\w+)*))\}}")


def _spelled(text: str, filters: Iterable[str]) -> str:
    for name in filters:
        if name in _ENCODINGS:
            text = _ENCODINGS[name](text)
        elif cut := re.fullmatch(r"(first|last)(\d+)", name):
            text = text[: int(cut[2])] if cut[1] == "first" else text[-int(cut[2]) :]
    return text


def _unmask_text(tokens: re.Pattern[str], known: Mapping[str, str], text: str) -> str:
    def value_of(token: re.Match[str]) -> str:
        if (name := token[1]) is None:
            return "$"
        return _spelled(known[name], token[2].split("|")[1:]) if name in known else _token(name, ())

    return tokens.sub(value_of, text)


def _expand_text(known: Mapping[str, str], text: str) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda token: known.get(token[1], token[0]), text)


def _fits(pattern: Json, value: Json, wildcard: re.Pattern[str]) -> bool:
    if isinstance(pattern, dict) and isinstance(value, dict):
        return pattern.keys() == value.keys() and all(_fits(pattern[key], value[key], wildcard) for key in pattern)
    if isinstance(pattern, list) and isinstance(value, list):
        return len(pattern) == len(value) and all(_fits(*pair, wildcard) for pair in zip(pattern, value, strict=True))
    if isinstance(pattern, str) and isinstance(value, str):
        *before, last = map(re.escape, wildcard.split(pattern)[::3])
        # Atomic groups search for each piece only once, so a long text cannot make this slow.
        middle = "".join(f"(?>.*?{piece})" for piece in before[1:])
        return bool(re.fullmatch(f"{before[0]}{middle}.*{last}" if before else last, value, re.DOTALL))
    return bool(pattern == value)


def _map_field(field: str, value: Json, change: _Change) -> Json:
    if field in _CONTROL_PARTS and isinstance(value, dict):
        control = _CONTROL_PARTS[field]
        return {part: item if part in control else _map_text(item, change, _OWN_WORDS) for part, item in value.items()}
    return _map_text(value, change, _OWN_WORDS)


def _map_text(value: Json, change: _Change, kept: Collection[str]) -> Json:
    if isinstance(value, str):
        return value if value in kept else change(value)
    if not isinstance(value, dict):
        return [_map_text(item, change, kept) for item in value] if isinstance(value, list) else value
    if kept and "file" in value and is_file(value):
        return value | {"name": _map_text(value["name"], change, kept)}
    return {key if key in kept else change(key): _map_text(item, change, kept) for key, item in value.items()}
