"""What an MCP tool sends beside its structured result, such as a summary or a picture.

It is stored in the output under one key, so hooks, caches and keyed effects treat it like the rest. The gate takes it
out again. A program therefore gets exactly the output that the tool's schema describes, and an agent gets both.
"""

from hames.journal.values import Json

ATTACHMENTS = "_mcp_content"


def without_attachments(output: Json) -> Json:
    if isinstance(output, dict) and ATTACHMENTS in output:
        return {key: value for key, value in output.items() if key != ATTACHMENTS}
    return output


def attachments_of(output: Json) -> Json:
    return output.get(ATTACHMENTS) if isinstance(output, dict) else None
