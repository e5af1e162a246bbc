"""Tasks that call the tools of the `flows` fixture."""

from functools import partial


def calling(tool, text, **keys):
    return {"tool": tool, "args": {"text": text}, **keys}


note, look = partial(calling, "note"), partial(calling, "look")
WAIT = {"type": "wait"}
