"""Expands `${NAME}` and `${NAME:-default}` in definitions. The inserted values are never expanded or rendered."""

import io
import json
import os
import re
from collections.abc import Callable
from typing import Self

from hames.definitions.templates.tokens import Tag, split
from hames.journal.secrets import MIN_SECRET_CHARS

_VARIABLE = re.compile(r"\$(?P<escaped>\$)?(?P<rest>\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\})", re.A)
_SLOT = re.compile("\0(\\d+)\0")
_REVEALING_CHARS = 24
_SCALAR = re.compile(r"-?\d+(\.\d+)?|true|false")


class Expanded(str):
    """Text that remembers which of its parts came from the environment."""

    _outline: str
    _values: list[str]

    @classmethod
    def of(cls, outline: str, values: list[str]) -> Self:
        text = cls(_fill(outline, values, str))
        text._outline, text._values = outline, values
        return text

    def as_template(self) -> str:
        """The same text, with the environment's values escaped so that a template treats them as data."""
        return "".join(map(self._fill_part, split(self._outline)))

    def _fill_part(self, part: str | Tag) -> str:
        if isinstance(part, str):
            return _fill(part.replace("{\0", '{{ "{" }}\0'), self._values, _as_template_text)
        pieces = re.split(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')""", str(part), flags=re.S)
        spellings = (_as_operand, _as_string_content)
        return "".join(_fill(piece, self._values, spellings[index % 2]) for index, piece in enumerate(pieces))


class Environment:
    """The process's variables, which override those of a .env file. `secrets` holds the variables that were used.

    With `for_replay`, an unset variable gets a made-up value, which is safe because a replay sends nothing. The value
    is valid as a URL or a key, and masking turns it back into the `${NAME}` that was recorded.
    """

    def __init__(self, dotenv: str = "", *, for_replay: bool = False) -> None:
        self.made_up: dict[str, str] = {}  # For each made-up variable, the error to show if its value is invalid.
        self._for_replay = for_replay
        self._values = {**_parse_dotenv(dotenv), **os.environ}
        self.secrets: dict[str, str] = {}

    def get(self, name: str) -> str | None:
        return self._values.get(name)

    def expand(self, text: str) -> str:
        """Raises ValueError if a variable has neither a value nor a default."""
        if "${" not in text:
            return text
        values: list[str] = []

        def slot(match: re.Match[str]) -> str:
            values.append(f"${match['rest']}" if match["escaped"] else self._value(match["name"], match["default"]))
            return f"\0{len(values) - 1}\0"

        return Expanded.of(_VARIABLE.sub(slot, text.replace("\0", "")), values)

    def _value(self, name: str, default: str | None) -> str:
        value = self._values.get(name)
        if not value and default is not None:
            return default
        if value is None:
            message = f"${{{name}}} is not set; set it in the environment or .env, or write ${{{name}:-default}}"
            message += f". To keep it as text, write $${{{name}}}"
            if not self._for_replay:
                raise ValueError(message)
            value, self.made_up[name] = f"http://{name}.invalid", message
        self.secrets[name] = value
        return value


def without_secrets(message: str, secrets: dict[str, str]) -> str:
    """Mask secrets in a message. It may truncate them or change their case, so long prefixes are masked too."""
    for name, value in secrets.items():
        for length in range(min(len(value), len(message)), min(len(value), _REVEALING_CHARS) - 1, -1):
            if length >= MIN_SECRET_CHARS and value[:length].lower() in message.lower():
                message = re.sub(re.escape(value[:length]), f"${{{name}}}", message, flags=re.I)
    return message


def _parse_dotenv(text: str) -> dict[str, str]:
    if not text:
        return {}
    from dotenv import dotenv_values

    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def _fill(outline: str, values: list[str], spell: Callable[[str], str]) -> str:
    return _SLOT.sub(lambda slot: spell(values[int(slot[1])]), outline)


def _as_template_text(value: str) -> str:
    could_open_a_tag = re.search(r"\{[{%#]|\{\Z", value)
    return f"{{{{ {_as_operand(value)} }}}}" if could_open_a_tag else value


def _as_operand(value: str) -> str:
    return value if _SCALAR.fullmatch(value) else f'"{_as_string_content(value)}"'


def _as_string_content(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1].replace("'", "\\'")
