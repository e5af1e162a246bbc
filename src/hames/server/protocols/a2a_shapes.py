"""Between Hames's values and A2A's: a definition's card, a message's contents, and a run as a task."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version

from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import ContentTypeNotSupportedError

from hames.definitions.agents import AgentSpec
from hames.definitions.templates.engine import as_text
from hames.journal.events import ENDED
from hames.journal.values import File, Json, JsonObject, decode, is_file
from hames.runtime.catalog import Runnable
from hames.tools.transports.a2a import EXTENSION, PARAM, data_part, file_of, file_part, value_of, well_formed

OUTPUT = "output"  # The id of a task's one artifact.
CONTEXT_TAG = "a2a_context"  # A workflow has no thread, so its run keeps the context in this tag.
INPUT_WAITS = ("approval", "question", "signal")
ENDINGS = {
    "succeeded": a2a.TASK_STATE_COMPLETED,
    "failed": a2a.TASK_STATE_FAILED,
    "cancelled": a2a.TASK_STATE_CANCELED,
}
_MODES = ["text/plain", "application/json"]
_SHOWN_OF_A_WAIT = ("id", "kind", "path", "message", "tool", "args", "signal", "schema", "may_answer")


def is_agent(entry: Runnable) -> bool:
    return isinstance(entry.spec, AgentSpec)


def card_of(entry: Runnable, url: str) -> a2a.AgentCard:
    kind = "agent" if is_agent(entry) else "workflow"
    description = well_formed(entry.description) or f"The {kind} {entry.name}"
    takes = f"\n\nIts params go in a data part, with this schema: {as_text(entry.params)}" if entry.params else ""
    about_hames = "A repeated message id is the same message. A task that needs input lists its waits in a data part."
    bearer = a2a.HTTPAuthSecurityScheme(scheme="bearer", description="An API key of this server")
    return a2a.AgentCard(
        name=entry.name,
        description=description,
        version=entry.version or version("hames"),
        supported_interfaces=[
            a2a.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each) for each in ("1.0", "0.3")
        ],
        capabilities=a2a.AgentCapabilities(
            streaming=True,
            push_notifications=False,
            extensions=[a2a.AgentExtension(uri=EXTENSION, description=about_hames)],
        ),
        security_schemes={"key": a2a.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[a2a.SecurityRequirement(schemes={"key": a2a.StringList()})],
        default_input_modes=[*_MODES, "*/*"],
        default_output_modes=_MODES,
        skills=[a2a.AgentSkill(id=entry.name, name=entry.name, description=description + takes, tags=[kind])],
    )


@dataclass(frozen=True, slots=True)
class Contents:
    """What a message holds."""

    text: str
    data: JsonObject
    files: list[tuple[str | None, File]]  # Each comes with the name of its param, if the sender gave one.

    @classmethod
    def of(cls, message: a2a.Message) -> "Contents":
        texts, data, files = [], JsonObject(), []
        for part in message.parts:
            match part.WhichOneof("content"):
                case "text":
                    texts.append(part.text)
                case "data" if isinstance(value := value_of(part.data), dict):
                    data |= value
                case "data":
                    texts.append(as_text(value))
                case "raw":
                    files.append((str(part.metadata[PARAM]) if PARAM in part.metadata else None, file_of(part)))
                case _:
                    raise ContentTypeNotSupportedError("a part must hold text, data or a file's bytes, and not a URL")
        return cls("\n".join(texts), data, files)

    def as_params(self, schema: JsonObject | None) -> dict[str, object]:
        """Text and files go to the only param that can be meant, or else to `message` and `file`."""
        properties = (schema or {}).get("properties", {})
        params: dict[str, object] = dict(self.data)

        def only(kinds: tuple[str | None, ...], otherwise: str) -> str:
            wanted = [name for name in (schema or {}).get("required") or properties if name not in params]
            fitting = [name for name in wanted if _type_of(properties.get(name)) in kinds]
            return fitting[0] if len(fitting) == 1 and otherwise not in properties else otherwise

        by_param: dict[str, list[File]] = {}
        for name, file in self.files:
            by_param.setdefault(name or only(("object", "array"), "file"), []).append(file)
        for name, files in by_param.items():
            params[name] = files if len(files) > 1 or _type_of(properties.get(name)) == "array" else files[0]
        if "message" not in properties and not self.data and isinstance(given := parsed(self.text), dict):
            return given | params
        return params | {only(("string", None), "message"): self.text} if self.text else params


def parsed(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        return decode(text.encode())
    return text


def _type_of(schema: Json) -> Json:
    return schema.get("type") if isinstance(schema, dict) else None


def plain_verdict(contents: Contents) -> bool | None:
    """An approval must be plain, so that "yes, but only half" approves nothing."""
    if isinstance(approved := contents.data.get("approved"), bool):
        return approved
    word = contents.text.strip().lower().rstrip(".!")
    if "approved" not in contents.data and word in ("approve", "approved", "yes", "reject", "rejected", "no"):
        return word in ("approve", "approved", "yes")
    return None


def context_of(run: JsonObject) -> str:
    return well_formed(run["thread"] or run["tags"].get(CONTEXT_TAG) or run["id"])


def status_of(run: JsonObject, asks: Sequence[JsonObject], words: str) -> a2a.TaskStatus:
    """`asks` are the waits that a message could answer. The same state of a run always gives the same status."""
    if run["status"] in ENDED:
        state, since, id = ENDINGS[run["status"]], run["ended_at"], "end"
        parts = [] if run["status"] == "succeeded" else [text_part(words), data_part({"error": run["error"]})]
    elif asks:
        state, since, id = a2a.TASK_STATE_INPUT_REQUIRED, asks[-1]["since"], "-".join(wait["id"] for wait in asks)
        waits = [{name: wait[name] for name in _SHOWN_OF_A_WAIT if name in wait} for wait in asks]
        parts = [text_part("\n".join(map(_request_in_words, asks))), data_part({"waits": waits})]
    else:
        has_begun = run["status"] != "queued" or any(status != "pending" for status in run["tasks"].values())
        state, since, id = a2a.TASK_STATE_WORKING if has_begun else a2a.TASK_STATE_SUBMITTED, run["created_at"], "work"
        parts = [text_part(words)] if words else []
    status = a2a.TaskStatus(state=state, message=said(run, id, parts) if parts else None)
    status.timestamp.FromDatetime(datetime.fromisoformat(since))
    return status


def said(run: JsonObject, id: str, parts: Sequence[a2a.Part]) -> a2a.Message:
    return a2a.Message(
        message_id=f"{run['id']}:{id}", role=a2a.ROLE_AGENT, task_id=run["id"], context_id=context_of(run), parts=parts
    )


def text_part(text: str) -> a2a.Part:
    return a2a.Part(text=well_formed(text))


def artifact_of(output: Json, files: Sequence[File]) -> a2a.Artifact:
    value = [] if is_file(output) and files else [text_part(output) if isinstance(output, str) else data_part(output)]
    return a2a.Artifact(artifact_id=OUTPUT, name=OUTPUT, parts=[*value, *map(file_part, files)])


def _request_in_words(wait: JsonObject) -> str:
    if wait["kind"] == "question":
        return str(wait["message"])
    if wait["kind"] == "signal":
        return f"The task waits for the signal {wait['signal']}."
    what = f"{wait.get('tool') or wait['path']} {as_text(wait['args']) if wait.get('args') else ''}".strip()
    how = 'Answer "approve" or "reject".' if wait["may_answer"] else "Someone with the right to approve must answer."
    return " ".join(filter(None, (f"{what} needs an approval.", wait.get("message"), how)))
