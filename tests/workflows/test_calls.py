import email
import email.policy
import io
import threading

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from PIL import Image

from hames.tools.python import tool
from support.tasks import note

OUTBOX = {"hames.toml": '[smtp]\noutbox = "outbox"'}


def _png():
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


LOGO = _png()


@pytest.fixture
async def site():
    async def answer(request):
        match request.match_info["page"]:
            case "data":
                return web.json_response({"key": request.headers.get("X-Key")})
            case "logo.png":
                return web.Response(body=LOGO, content_type="image/png")
        return web.Response(text="你好")

    app = web.Application()
    app.router.add_get("/{page}", answer)
    async with Server(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


def sent(project):
    files = (project.folder / "outbox").glob("*.eml")
    return [email.message_from_bytes(file.read_bytes(), policy=email.policy.default) for file in files]


async def test_an_llm_task_gives_text_and_gets_objects_as_json(flows, project):
    model = flows.model("fine")
    project.write({"prompts/rate.txt": "\ufeffRate {{ .page }} for {{ params.who }}"})
    rate = {"type": "llm_node", "prompt_file": "../prompts/rate.txt", "system": "Be {{ 'brief' }}"}
    run = await flows.run({"rate": rate, "page": {"value": {"title": "你好"}}}, {"who": "me"})
    assert (run["output"]["rate"], model.requests[0].output_schema) == ("fine", None)
    assert model.requests[0].prompt.replace(": ", ":") == 'Rate {"title":"你好"} for me'
    assert "Be brief" in str(model.requests[0].messages[0])


async def test_an_inferred_schema_is_sent_and_held_to(flows):
    model = flows.model({"tone": "awful"}, {"tone": "bad"})
    tasks = {"rate": {"prompt_template": "Rate it"}, "alert": note("alert", condition="{{ .rate.tone == 'bad' }}")}
    run = await flows.run(tasks)
    assert model.requests[0].output_schema["properties"]["tone"]["enum"] == ["bad", "other"]
    assert run["output"] == {"rate": {"tone": "bad"}, "alert": "alert"}


async def test_pages_come_as_json_text_or_a_file_that_an_email_can_carry(flows, project, site):
    project.write(OUTBOX)
    tasks = {
        "pages": {
            "url": site + "/{{ item }}",
            "for_each": ["data", "text", "logo.png"],
            "headers": {"X-Key": "{{ 7 }}"},
        },
        "mail": {"to": "ops@example.com", "subject": "Logo", "body": "{{ pages[1] }}", "attachments": "{{ pages[2] }}"},
    }
    run = await flows.run(tasks)
    assert run["output"]["pages"][:2] == [{"key": "7"}, "你好"]
    [message] = sent(project)
    assert message["Message-ID"] == run["output"]["mail"]["message_id"]
    assert [part.get_content() for part in message.iter_attachments()] == [LOGO]


async def test_an_image_task_shows_the_model_a_file_and_nothing_else(flows, project, site):
    model = flows.model("a logo")
    see = {"type": "image_node", "image": "{{ input }}", "prompt_template": "What is it?"}
    run = await flows.run({"page": {"url": site + "/{{ params.page }}"}, "see": see}, {"page": "logo.png"})
    assert (run["output"]["see"], model.requests[0].messages[-1]["files"]) == ("a logo", [run["output"]["page"]])
    assert (await project.run("flow", {"page": "text"}))["error"]["code"] == "bad_value"


@pytest.mark.parametrize("url", ["{{ params.site }}/text", "http://127.0.0.1:{{ params.port }}/text"])
async def test_a_private_address_from_data_needs_the_egress_list(flows, project, site, url):
    given = {"site": site, "port": site.rpartition(":")[2]}
    assert "egress" in (await flows.run({"page": {"url": url}}, given))["error"]["message"]
    project.write({"hames.toml": '[egress]\nallow = ["127.0.0.1"]'})
    await project.restart()
    assert (await project.run("flow", given))["output"] == {"page": "你好"}


async def test_an_emails_subject_and_body_default_to_its_name_and_dependencies(flows, project):
    project.write(OUTBOX)
    tasks = {"the-tone": {"value": "{{ '{{ bad }}' }}"}, "count": {"value": 3}}
    await flows.run(tasks | {"alert": {"to": ["ops@example.com"], "depends_on": list(tasks)}})
    [message] = sent(project)
    assert message["Subject"] == "alert"
    assert message.get_content().splitlines() == ["the-tone:", "{{ bad }}", "", "count:", "3"]


async def test_a_failure_notice_says_by_default_what_failed(flows, project):
    project.write(OUTBOX)
    flows.broken.add("deck")
    run = await flows.run({"deck": note("deck"), "tell": {"to": "ops@example.com"}}, on_failure="tell")
    assert sent(project)[0].get_content().strip() == f"Run {run['id']} failed: deck is broken"


async def test_cpu_tasks_have_threads_of_their_own_in_nested_workflows_too(flows, project):
    @tool(effect="read")
    def pool() -> str:
        return threading.current_thread().name.partition("_")[0]

    project.objects.append(pool)
    flows.write({"inherits": {"tool": "pool"}, "own": {"tool": "pool", "resource_type": "io"}}, name="inner")
    run = await flows.run({"plain": {"tool": "pool"}, "heavy": {"workflow": "inner", "resource_type": "cpu"}})
    assert run["output"] == {"plain": "hames-io", "heavy": {"inherits": "hames-cpu", "own": "hames-io"}}
