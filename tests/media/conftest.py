"""An OpenAI-style server for audio and embeddings."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer


class MediaServer:
    """Answers with `replies` in turn: bytes, JSON, or (status, message)."""

    def __init__(self):
        self.replies, self.requests = [], []

    async def answer(self, request):
        if request.content_type == "application/json":
            fields = await request.json()
        else:
            fields = dict(await request.post())
            fields["file"] = (fields["file"].filename, fields["file"].content_type, fields["file"].file.read())
        self.requests.append({"path": request.path, "key": request.headers.get("Authorization"), **fields})
        match self.replies.pop(0):
            case bytes(body):
                return web.Response(body=body)
            case (status, message):
                return web.json_response({"error": {"message": message}}, status=status)
            case reply:
                return web.json_response(reply)


@pytest.fixture
async def server(project):
    """The project's default entry, which falls back on `spare`, also this server."""
    media, app = MediaServer(), web.Application()
    app.router.add_post("/{path:.*}", media.answer)
    async with TestServer(app) as listening:
        url = listening.make_url("/v1")
        entry = (
            f'[models.default]\nmodel = "main"\nbase_url = "{url}"\napi_key = "sk-not-for-logs"\nfallback = "spare"\n'
        )
        project.write({"hames.toml": f'{entry}[models.spare]\nmodel = "spare"\nbase_url = "{url}"\n'})
        yield media


@pytest.fixture
def run_task(project):
    """Runs a workflow of one task, given as lines of TOML."""

    async def run(task, **params):
        project.write(
            {"workflows/one.toml": f'[dag]\nname = "one"\noutput = "{{{{ t }}}}"\n[[tasks]]\nname = "t"\n{task}'}
        )
        await (await project.engine()).reload()
        return await project.run("one", params)

    return run
