import asyncio
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest

from hames.journal.events import Kind

# In an environment of its own, since it needs another jsonschema-rs than Hames does.
SCHEMATHESIS = Path(sys.prefix, "schemathesis/bin/schemathesis")
# Real names, so that generated requests get past the 404s. `wait=0` keeps any from holding the run up.
CONFIG = """
[parameters]
"path.id" = "done"
"query.wait" = 0

[[operations]]
include-path-regex = "^/v1/tools/"
parameters = { "path.name" = "find_order" }

[[operations]]
include-path-regex = "^/v1/definitions/"
parameters = { "path.name" = "greet" }

[[operations]]
include-path-regex = "/(signals|waits)/"
parameters = { "path.id" = "waiting" }

[[operations]]
include-path-regex = "^/v1/(ag-ui|ai-sdk)/"
parameters = { "path.agent" = "helper" }

[[operations]]
include-path = "/v1/runs"
parameters = { "body.name" = "greet" }

[[operations]]
include-path = "/v1/chat/completions"
parameters = { "body.model" = "helper" }
"""


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.skipif(not SCHEMATHESIS.exists(), reason="schemathesis is not installed; `make test-heavy` installs it")
async def test_schemathesis_finds_no_server_error_and_no_answer_that_breaks_the_document(server, admin, tmp_path):
    await admin.start("greet", {"who": "you"}, id="done")
    await admin.start("returns", id="waiting")
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    command = [SCHEMATHESIS, "run", f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {admin.key}"]
    command += ["--seed", "1", "--max-examples", "10", "--phases", "coverage,fuzzing"]
    command += ["--checks", "not_a_server_error,content_type_conformance,response_schema_conformance"]
    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


async def test_the_document_types_every_event_of_a_stream(admin):
    document = await admin.ok("GET", "/openapi.json")
    stream = document["paths"]["/v1/runs/{id}/events"]["get"]["responses"]["200"]["content"]["text/event-stream"]
    data = stream["schema"]["properties"]["data"]["contentSchema"]
    validator = jsonschema_rs.validator_for(data | {"components": document["components"]})
    assert {*Kind} < document["components"]["schemas"]["StreamEvent"]["discriminator"]["mapping"].keys()

    run = await admin.start("helper", message="refund A", thread="t")
    async with admin.events(run) as events:
        await admin.ok("POST", f"/v1/runs/{run['id']}/waits/{run['waits'][0]['id']}", {"approved": True})
        sent = [event["data"] async for event in events]
    for event in sent:
        validator.validate(event)
    assert {"token", "wait.opened", "mail.answer", "run.ended"} <= {event["kind"] for event in sent}
    assert not validator.is_valid(sent[-1] | {"data": {"status": 7}})
