"""Taking personal data out of a recording. The same text always becomes the same stand-in, so the run still replays."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import re2

from hames.errors import UsageError
from hames.evals.recording import Recording
from hames.journal.values import Json, JsonObject, is_file

FIELD = "field:"
MIN_CHARS_INSIDE_TEXT = 4  # a shorter value is replaced only where it is a whole string
_EMAIL = r"[\p{L}\p{N}._%+-]+@[\p{L}\p{N}-]+(?:\.[\p{L}\p{N}-]+)+"
_SURROGATES = re.compile("[\ud800-\udfff]")
# The fields of an event that hold users' data. The others are the journal's own.
_CONTENT = ("request", "output", "data", "shown", "detail", "reason", "by", "via", "message", "eval")


class Redactor:
    """A rule is `email`, `user`, `field:NAME` or a regular expression."""

    def __init__(self, rules: Sequence[str]) -> None:
        self._users = "user" in rules
        self._fields = {rule.removeprefix(FIELD) for rule in rules if rule.startswith(FIELD)}
        self._patterns = [_compiled(rule) for rule in rules if rule != "user" and not rule.startswith(FIELD)]
        self._stand_ins: dict[str, str] = {}

    def __call__(self, recording: Recording, definitions: str) -> Recording:
        """What the definitions spell out stays, since a replay would spell it again. Files are left out."""
        contents = [[_content(event.data) for event in recording.events], recording.blocks]
        found = {*self._find(contents, False), *(_users(recording) if self._users else ())}
        change = self._replacer([text for text in found if text and not _spells(definitions, text)])
        events = [replace(event, data=self._event(event.data, change)) for event in recording.events]
        run = replace(recording.run, username=change(recording.run.username), id=change(recording.run.id))
        return Recording(run, events, recording.discovered, [], self._map(recording.blocks, change, False))

    def _find(self, value: Json, in_field: bool) -> Iterator[str]:
        if isinstance(value, str):
            yield from [value] if in_field else ()
            searchable = _SURROGATES.sub(" ", value)
            yield from (match.group() for pattern in self._patterns for match in pattern.finditer(searchable))
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from self._find(key, False)
                yield from self._find(item, in_field or key in self._fields)
        elif isinstance(value, list):
            for item in value:
                yield from self._find(item, in_field)
        elif in_field and type(value) in (int, float):
            yield str(value)

    def _replacer(self, texts: list[str]) -> Callable[[str], str]:
        for text in sorted(texts):
            # An address keeps its domain, which guards often look at.
            domain = text[text.index("@") :] if re2.fullmatch(_EMAIL, _SURROGATES.sub(" ", text)) else ""
            self._stand_ins.setdefault(text, f"redacted{len(self._stand_ins) + 1}{domain}")
        whole = {text: self._stand_ins[text] for text in texts}
        inside = {
            spelling: stand_in
            for text, stand_in in whole.items()
            if len(text) >= MIN_CHARS_INSIDE_TEXT
            for spelling in (text, _as_in_json(text))
        }
        anywhere = re.compile("|".join(map(re.escape, sorted(inside, key=len, reverse=True))) or "(?!)")
        return lambda text: whole.get(text) or anywhere.sub(lambda match: inside[match[0]], text)

    def _event(self, data: JsonObject, change: Callable[[str], str]) -> JsonObject:
        changed: JsonObject = data | self._map({name: data[name] for name in _CONTENT if name in data}, change, False)
        if "error" in data:
            told = {name: value for name, value in data["error"].items() if name in ("message", "details")}
            changed["error"] = data["error"] | self._map(told, change, False)
        return changed | ({"fork": data["fork"] | {"by": change(data["fork"]["by"])}} if "fork" in data else {})

    def _map(self, value: Json, change: Callable[[str], str], in_field: bool) -> Json:
        if isinstance(value, str):
            return change(value)
        if is_file(value):
            return value | {"name": self._map(value["name"], change, False)}
        if isinstance(value, dict):
            return {
                change(key): self._map(item, change, in_field or key in self._fields) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._map(item, change, in_field) for item in value]
        return 0 if in_field and type(value) in (int, float) else value


def _compiled(rule: str) -> "re2._Regexp":
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(_EMAIL if rule == "email" else rule, options)
    except (re2.error, UnicodeError):
        raise UsageError(f"--redact {rule!r} is not email, user, field:NAME or a regular expression of RE2") from None


def _content(data: JsonObject) -> list[Json]:
    """A model call's detail repeats its request and reply as JSON text, and is never exported."""
    names = [name for name in _CONTENT if name != "detail" or data.get("type") != "model"]
    return [*(data.get(name) for name in names), *(data.get("error", {}).get(name) for name in ("message", "details"))]


def _users(recording: Recording) -> Iterator[str]:
    for data in (event.data for event in recording.events):
        yield from (holder[name] for holder in (data, data.get("fork", {})) for name in ("by", "via") if name in holder)


def _spells(definitions: str, text: str) -> bool:
    return text in definitions and re.search(rf"(?<![\w.@-]){re.escape(text)}(?![\w@-])", definitions) is not None


def _as_in_json(text: str) -> str:
    """A prompt shows an object as JSON."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")
