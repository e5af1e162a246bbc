"""Removes personal data from a recording. Equal texts get the same stand-in, so the run still replays."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import re2

from hames.errors import UsageError
from hames.evals.recording import Recording, without_detail
from hames.journal.blobs import Blob
from hames.journal.events import Event
from hames.journal.values import Json, JsonObject, decode, encode, is_file
from hames.models.outputs import json_text

FIELD = "field:"
MIN_CHARS_INSIDE_TEXT = 4  # A shorter value is replaced only where it is the whole string.
# In scripts written without spaces, a change of script marks where an email address begins and ends.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\x{30fc}"
_SPACED = rf"[^\P{{L}}{_UNSPACED}]"
_LABEL = rf"(?:(?:{_SPACED}|[\p{{N}}-])+|[{_UNSPACED}]+)"
_EMAIL = rf"(?:(?:{_SPACED}|[\p{{N}}._%+-])+|[{_UNSPACED}]+)@{_LABEL}(?:\.{_LABEL})+"
_SURROGATES = re.compile("[\ud800-\udfff]")
_JSON_BREAKS = re.compile(r"\\[nrt]")
# These fields come from the journal or the definitions. Any other field, including a new one, may hold user data.
_OWN_FIELDS = {
    *("type", "kind", "id", "wait", "mail", "status", "stop_reason", "effect", "masked", "secrets", "usage", "took"),
    *("until", "sent_at", "tasks", "roles", "permissions", "versions", "rollouts", "model"),
}
_OWN_PARTS = {
    "request": ("tools", "output_schema"),
    "error": ("code", "class"),
    "fork": ("inherited", "limits", "digest"),
}


class Redactor:
    """A rule is `email`, `user`, `field:NAME` or a regular expression."""

    def __init__(self, rules: Sequence[str]) -> None:
        self._users = "user" in rules
        self._fields = {rule.removeprefix(FIELD) for rule in rules if rule.startswith(FIELD)}
        self._patterns = [_compiled(rule) for rule in rules if rule != "user" and not rule.startswith(FIELD)]
        self._stand_ins: dict[str, str] = {}

    def __call__(self, recording: Recording, definitions: str) -> Recording:
        """Text that appears in the definitions is kept, because a replay would produce it again. Files are dropped."""
        notes = _notes(recording)
        contents = [list(_content(event).values()) for event in recording.events]
        found = {*self._find([contents, recording.blocks, notes], False), *(_users(recording) if self._users else ())}
        definitions += _offered_tools(recording)
        change = _Replacer(
            self._assign([each for each in found if not _mentions(definitions, str(each))]), self._fields
        )
        run = replace(recording.run, username=change(recording.run.username), id=change(recording.run.id))
        events = [_redacted(event, change) for event in recording.events]
        redacted = Recording(run, events, recording.discovered, [], change(recording.blocks))
        for memory, its_notes in zip(redacted.memories(), notes, strict=True):
            file = Blob.of(encode(change(its_notes)), memory["notes"]["content_type"])
            memory["notes"] |= {"file": file.digest, "size": len(file.data)}
            redacted.files.append(file)
        return redacted

    def _find(self, value: Json, in_field: bool) -> Iterator[str | float]:
        if isinstance(value, str):
            yield from [value] if in_field else ()
            searchable = _SURROGATES.sub(" ", value)
            for pattern in self._patterns:
                # A prompt may show an object as JSON, where the n of an escaped line break is not part of an address.
                text = _JSON_BREAKS.sub(" ", searchable) if pattern.pattern == _EMAIL else searchable
                yield from (match.group() for match in pattern.finditer(text))
        elif is_file(value):
            yield from self._find(value["name"], in_field)
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from self._find(key, False)
                yield from self._find(item, in_field or key in self._fields)
        elif isinstance(value, list):
            for item in value:
                yield from self._find(item, in_field)
        elif _is_number(value) and (in_field or any(pattern.fullmatch(str(value)) for pattern in self._patterns)):
            yield value

    def _assign(self, found: list[str | float]) -> dict[str, str]:
        texts = sorted(each for each in found if each and isinstance(each, str))
        for text in texts:
            # An email address keeps its domain, because guards often check it.
            domain = text[text.index("@") :] if re2.fullmatch(_EMAIL, _SURROGATES.sub(" ", text)) else ""
            self._stand_ins.setdefault(text, f"redacted{len(self._stand_ins) + 1}{domain}")
        numbers = [str(each) for each in found if _is_number(each) and len(str(each)) >= MIN_CHARS_INSIDE_TEXT]
        return {text: self._stand_ins[text] for text in texts} | dict.fromkeys(numbers, "0")


class _Replacer:
    """Replaces personal data with its stand-ins in any JSON value."""

    def __init__(self, stand_ins: dict[str, str], fields: set[str]) -> None:
        self._whole = stand_ins
        self._fields = fields
        self._inside = {
            spelling: stand_in
            for text, stand_in in stand_ins.items()
            if len(text) >= MIN_CHARS_INSIDE_TEXT
            for spelling in (text, json_text(text)[1:-1])  # A prompt may show the text escaped as JSON.
        }
        self._anywhere = re.compile("|".join(map(re.escape, sorted(self._inside, key=len, reverse=True))) or "(?!)")

    def __call__(self, value: Json, in_field: bool = False) -> Json:
        if isinstance(value, str):
            return self._whole.get(value) or self._anywhere.sub(lambda match: self._inside[match[0]], value)
        if is_file(value):
            return value | {"name": self(value["name"])}
        if isinstance(value, dict):
            return {self(key): self(item, in_field or key in self._fields) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item, in_field) for item in value]
        return 0 if _is_number(value) and (in_field or self._whole.get(str(value)) == "0") else value


def _redacted(event: Event, change: _Replacer) -> Event:
    data = without_detail(event.data)
    for name, value in _content(event).items():
        data[name] = data[name] | change(value) if name in _OWN_PARTS else change(value)
    return replace(event, path=change(event.path), data=data)


def _content(event: Event) -> JsonObject:
    if event.path.endswith(":window"):  # This step holds only the context sizes of an agent's models.
        return {}
    return {
        name: {key: part for key, part in value.items() if key not in _OWN_PARTS[name]} if name in _OWN_PARTS else value
        for name, value in without_detail(event.data).items()
        if name not in _OWN_FIELDS
    }


def _notes(recording: Recording) -> list[Json]:
    """Each conversation's first message and summaries, which are stored as a file."""
    files = {file.digest: file.data for file in recording.files}
    return [decode(files.get(memory["notes"]["file"], b"{}")) for memory in recording.memories()]


def _offered_tools(recording: Recording) -> str:
    """The tool definitions sent to models. Those from Python code and MCP servers are not in the definition files."""
    return "\n".join({json_text(request["tools"]) for _, request, _ in recording.steps() if "tools" in request})


def _users(recording: Recording) -> Iterator[str]:
    for data in (event.data for event in recording.events):
        authors = [part.get(role) for part in (data, data.get("fork", {})) for role in ("by", "via")]
        yield from filter(None, [*authors, data.get("eval", {}).get("user")])


def _compiled(rule: str) -> "re2._Regexp":
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(_EMAIL if rule == "email" else rule, options)
    except (re2.error, UnicodeError):
        raise UsageError(f"--redact {rule!r} is not email, user, field:NAME or a regular expression of RE2") from None


def _mentions(definitions: str, text: str) -> bool:
    return text in definitions and re.search(rf"(?<![\w.@-]){re.escape(text)}(?![\w@-])", definitions) is not None


def _is_number(value: Json) -> bool:
    return type(value) in (int, float)
