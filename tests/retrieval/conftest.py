"""A project whose `[retrieval]` model is a server on loopback, on each store."""

import asyncio
import re
import zlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hames.api.retrieval import KnowledgeBase, UserMemory
from hames.runs.caller import LOCAL
from hames.runs.service import RunService

SYNONYMS = {"holiday": "leave", "vacation": "leave", "notebook": "laptop"}
ROLES = """
[roles.staff]
permissions = ["run:*"]
[roles.manager]
permissions = ["run:*", "docs:managers"]
[roles.reader]
permissions = ["runs:read"]
"""


class VectorServer:
    """A text's vector counts its words, and synonyms count alike. Each model has its own places for the words."""

    def __init__(self):
        self.texts, self.dimensions, self.is_down, self.stalls = [], 256, False, False
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def answer(self, request):
        body = await request.json()
        if self.is_down or not all(body["input"]) or "POISON" in str(body["input"]):
            return web.json_response({"error": {"message": "no vectors today"}}, status=400)
        if len(body["input"]) > 1 or self.stalls:
            await self.is_open.wait()
        self.texts += body["input"]
        data = [{"embedding": self.vector(body["model"], text)} for text in body["input"]]
        return web.json_response({"data": data, "usage": {"prompt_tokens": 7}})

    async def rerank(self, request):
        """It prefers the longest document."""
        if self.is_down:
            return web.json_response({"error": {"message": "no ranks today"}}, status=400)
        documents = enumerate((await request.json())["documents"])
        return web.json_response({"results": [{"index": at, "relevance_score": len(text)} for at, text in documents]})

    def vector(self, model, text):
        vector = [0.001] * self.dimensions
        for word in re.findall(r"\w{4,}", text.lower()):
            vector[zlib.crc32(f"{model} {SYNONYMS.get(word, word)}".encode()) % self.dimensions] += 1
        return vector


class Library:
    def __init__(self, project, store_url, vectors, url):
        self.project, self.vectors = project, vectors
        self._head = f'store = "{store_url}"\n[retrieval]\nmodel = "vectors"\n[models.vectors]\nbase_url = "{url}"\n'
        self.configure()

    def configure(self, more="", model="first"):
        bases = '[knowledge.handbook]\npath = "docs"\n'
        self.project.write({"hames.toml": f'{self._head}model = "{model}"\n{ROLES}{bases}{more}'})
        (self.project.folder / "docs").mkdir(exist_ok=True)

    async def knowledge(self, name="handbook", caller=LOCAL):
        runs = RunService(await self.project.engine(), caller)
        return KnowledgeBase(lambda: runs.retrieval, name)

    async def memory(self, user, caller=LOCAL):
        runs = RunService(await self.project.engine(), caller)
        return UserMemory(lambda: runs.retrieval, user)

    async def sources(self, text, limit=5):
        return [passage["source"] for passage in await (await self.knowledge()).search(text, limit)]

    async def count(self, table):
        return (await (await self.project.engine()).store.database.read(f"SELECT COUNT(*) FROM {table}"))[0][0]


@pytest.fixture
async def library(project, store_url):
    vectors, app = VectorServer(), web.Application()
    app.router.add_post("/v1/embeddings", vectors.answer)
    app.router.add_post("/v1/rerank", vectors.rerank)
    async with TestServer(app) as server:
        yield Library(project, store_url, vectors, server.make_url("/v1"))
        await project.restart()
