"""Finds and loads the files that go with the messages of a model call."""

import asyncio
from collections.abc import Sequence

from hames.errors import NotFound, StepError
from hames.journal.values import File, Json, JsonObject, is_file
from hames.kernel.scope import Scope
from hames.models.media.pictures import fit_picture
from hames.models.messages import Message, user_message


def is_picture(file: JsonObject) -> bool:
    return str(file["content_type"]).startswith("image/")


def pictures_in(value: Json) -> list[JsonObject]:
    """At any depth."""
    if is_file(value):
        return [value] if is_picture(value) else []
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [picture for part in parts for picture in pictures_in(part)]


def attached_to(messages: Sequence[Message]) -> list[JsonObject]:
    return [file for message in messages for file in message.get("files", ())]


async def read_attached(
    scope: Scope, messages: Sequence[Message], max_edge: int
) -> tuple[list[Message], dict[str, File]]:
    """The messages to send, and their files by digest, with the pictures among them made fit.

    A bad file fails the call only in the last message. Earlier in a conversation it has failed its own turn already,
    or was erased with that turn, and it must not fail every later one.
    """
    files: dict[str, File] = {}
    for digest, value in {value["file"]: value for value in attached_to(messages)}.items():
        try:
            file = await scope.read_file(value)
            files[digest] = await asyncio.to_thread(fit_picture, file, max_edge) if is_picture(value) else file
        except (NotFound, StepError):
            if any(digest == each["file"] for each in attached_to(messages[-1:])):
                raise
    return [_with_only(files, message) for message in messages], files


def _with_only(files: dict[str, File], message: Message) -> Message:
    attached = attached_to([message])
    notes = [f"[{each['name']} is damaged or has been erased]" for each in attached if each["file"] not in files]
    if not notes:
        return message
    kept = [each for each in attached if each["file"] in files]
    return user_message("\n".join([message["content"], *notes]), kept)
