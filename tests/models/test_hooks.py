from hames.models.pipeline import ModelHook, OneModel


class Noting(ModelHook):
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    async def around(self, call, proceed):
        self.notes.append(f"{self.name} before {call.work} at {call.model}")
        result = await proceed()
        self.notes.append(f"{self.name} after")
        return result


async def test_hooks_route_a_call_and_wrap_it_once_however_often_it_is_resumed(models, server, rig):
    server.script("Hi")
    notes = []
    models.configure({"other": {}})
    pipeline = (
        models.layer.with_hook(Noting("outer", notes)).with_hook(OneModel("other")).with_hook(Noting("inner", notes))
    )

    async def program(scope):
        await pipeline.ask(scope, "ask", "Hello")
        await scope.wait_for_signal("go", "go")

    run = await rig.signal(await rig.run(program), "go")
    assert run["status"] == "succeeded"
    assert notes == ["outer before chat at other", "inner before chat at other", "inner after", "outer after"]
    assert (await rig.events(run, "step.done"))[0].data["request"]["model"] == "other"
