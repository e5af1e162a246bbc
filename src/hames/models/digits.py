"""Keeps the digits of a number that a float cannot hold, where the schema takes it as text, as a `Decimal`'s does."""

import re
from collections import defaultdict, deque
from decimal import Decimal

from hames.definitions.schema.decoding import alternatives
from hames.journal.values import Json, JsonObject

_LONG = re.compile(r"[0-9.]{17}")  # A float holds any 15 digits.
_NUMBER = re.compile(r"-?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]{1,3})?")


def with_all_digits(schema: JsonObject, value: Json, source: str) -> Json:
    """`value` was parsed from `source`, which still has each number as it was written."""
    if not _LONG.search(source):
        return value
    written: defaultdict[float, deque[str]] = defaultdict(deque)
    for text in _NUMBER.findall(source):
        if not text.lstrip("-").isdigit():
            written[float(text)].append(text)

    def restore(schemas: list[Json], item: Json) -> Json:
        parts = [part for each in schemas for part in alternatives(each, schema)]
        if isinstance(item, dict):
            return {name: restore([_of_field(part, name) for part in parts], each) for name, each in item.items()}
        if isinstance(item, list):
            return [restore([_of_item(part, index) for part in parts], each) for index, each in enumerate(item)]
        if not (isinstance(item, float) and (texts := written.get(item))):
            return item
        text = texts.popleft() if len(texts) > 1 else texts[0]  # Several numbers may round to one float.
        takes_both = all(any(kind in part.get("type", ()) for part in parts) for kind in ("number", "string"))
        return format(Decimal(text), "f") if takes_both and Decimal(text) != Decimal(repr(item)) else item

    return restore([schema], value)


def _of_field(schema: JsonObject, name: str) -> Json:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties"))


def _of_item(schema: JsonObject, index: int) -> Json:
    listed = schema.get("prefixItems", ())
    return listed[index] if index < len(listed) else schema.get("items")
