"""Whether a value is what a case expects."""

from hames.journal.values import Json


def contains(actual: Json, expected: Json) -> bool:
    """An object may have more fields than expected. Text may differ in the space around it."""
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            key in actual and contains(actual[key], expected[key]) for key in expected
        )
    if isinstance(expected, list):
        return isinstance(actual, list) and len(actual) == len(expected) and all(map(contains, actual, expected))
    if isinstance(expected, str):
        return isinstance(actual, str) and actual.strip() == expected.strip()
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)
