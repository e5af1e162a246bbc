"""Makes model calls as steps of real runs, on the rig's store."""

import asyncio
import base64

from hames.definitions.models import ModelSpec
from hames.journal.events import Kind
from hames.journal.values import File
from hames.models.messages import user_message
from hames.models.pipeline import ModelPipeline
from hames.models.router import ModelRouter

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "input_schema": {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}},
}
TONE = {"type": "object", "required": ["tone"], "properties": {"tone": {"enum": ["good", "bad"]}}}
PIXEL_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
PIXEL = File(base64.b64decode(PIXEL_BASE64), "pixel.png", "image/png")


class ModelRig:
    def __init__(self, rig, url):
        self.rig, self.url = rig, url
        self.live = []
        self.watching = False
        self._layers = []
        self.configure()

    def configure(self, others=None, **default):
        """Start anew, as another process would, with these keys in the default entry."""
        entries = {"default": default, **(others or {})}
        specs = {name: ModelSpec(**{"model": name, "base_url": self.url} | keys) for name, keys in entries.items()}
        self.layer = ModelPipeline(ModelRouter(self.rig.host, specs, self.rig.folder))
        self._layers.append(self.layer)

    async def close(self):
        for layer in self._layers:
            await layer.router.close()

    async def run(self, body):
        """Gives what `body(scope)` returns, or raises what it raises."""
        outcome = asyncio.get_running_loop().create_future()

        async def program(scope):
            with self.rig.store.notifications.listen(scope.run.record.uid, self._hear, live=self.watching):
                try:
                    outcome.set_result(await body(scope))
                except Exception as error:
                    outcome.set_exception(error)

        self.last_run = await self.rig.run(program)
        return await outcome

    async def ask(self, prompt="Hello", **options):
        return await self.run(lambda scope: self.layer.ask(scope, "ask", prompt, **options))

    async def chat(self, messages=None, **options):
        return await self.run(lambda scope: self.layer.chat(scope, "chat", messages or [user_message("Hi")], **options))

    async def steps(self):
        """The model steps of the last run, by path."""
        events = await self.rig.events(self.last_run)
        done = [each for each in events if each.kind in (Kind.STEP_DONE, Kind.STEP_FAILED)]
        restore = self.rig.store.blobs.restore
        tenant = (await self.rig.record(self.last_run)).tenant
        return {each.path: await restore(tenant, each.data) for each in done if each.data["type"] == "model"}

    async def detail(self):
        return list((await self.steps()).values())[-1]["detail"]

    def shown(self, kind):
        return "".join(each["text"] for each in self.live if each["kind"] == kind)

    def _hear(self, payload):
        if payload:
            self.live.append(payload)


async def hurried(clock, work, step_s=0.5):
    """Await `work` while the clock races, so that its pauses take no real time."""
    task = asyncio.ensure_future(work)
    while not (await asyncio.wait([task], timeout=0.005))[0]:
        clock.advance(step_s)
    return task.result()
