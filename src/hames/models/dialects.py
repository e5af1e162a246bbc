"""Which dialect a server is tried with first, and which next when it refuses one. There is no I/O here."""

import re
from dataclasses import replace

from hames.definitions.models import ModelSpec
from hames.errors import ModelError
from hames.models.exchange import Dialect, Request

_ABOUT_FORMAT = re.compile(r"response_?format|json[_ ]?(schema|object|mode)|schema|structured|grammar|guided", re.I)
_ABOUT_TOOLS = re.compile(
    r"not support (tool|function)|(tools?|calling|use)\W+(is|are) not supp|--jinja|auto-tool", re.I
)
_ABOUT_STREAMS = re.compile(r"stream", re.I)


def first_dialect(spec: ModelSpec) -> Dialect:
    native_tools = spec.tool_calls == "native" if spec.tool_calls else spec.provider != "local"
    field = "max_completion_tokens" if spec.base_url is None and spec.provider == "openai" else "max_tokens"
    return Dialect(spec.output_mode, native_tools, max_tokens_field=field)


def step_down(request: Request, error: ModelError) -> Dialect | None:
    """A plainer way to put a request, if the server's complaint is about how it was put."""
    dialect, said = request.dialect, error.message
    if request.ignored_stream and dialect.streams:
        return replace(dialect, streams=False)
    if error.code != "bad_request" and error.details.get("status") != 500:
        return None
    if request.max_tokens and dialect.max_tokens_field == "max_tokens" and "max_completion_tokens" in said:
        return replace(dialect, max_tokens_field="max_completion_tokens")
    if request.live and dialect.stream_options and "stream_options" in said:
        return replace(dialect, stream_options=False)
    if request.live and error.code == "bad_request" and _ABOUT_STREAMS.search(said.replace("upstream", "")):
        return replace(dialect, streams=False)
    if request.tools and _ABOUT_TOOLS.search(said):
        return replace(dialect, native_tools=False)
    if request.output_schema is not None and _ABOUT_FORMAT.search(said):
        return replace(dialect, output_mode="json" if dialect.output_mode == "schema" else "prompt")
    return None
