import dataclasses
import datetime
from typing import Annotated, Literal

import pydantic
import pytest

import hames
from hames.models.messages import assistant_message, system_message, user_message
from hames.testing import ScriptedModel
from support.chat_server import fails


class Booking(pydantic.BaseModel):
    day: datetime.date
    guests: int

    @pydantic.field_validator("guests")
    @classmethod
    def fits(cls, guests):
        if guests > 8:
            raise ValueError("a table seats 8")
        return guests


@dataclasses.dataclass
class Point:
    x: int


async def test_values_are_rendered_once_and_a_prompt_without_values_is_not_a_template(server):
    server.script(lambda body: body["messages"][0]["content"])
    model = hames.Model(model="m", base_url=server.url)
    assert await model.ask("Rate this: {{ text }}", {"text": "{{ 1 + 1 }}"}) == "Rate this: {{ 1 + 1 }}"
    assert await model.ask("What does {{ x }} mean?") == "What does {{ x }} mean?"


async def test_a_types_own_validators_are_fed_back():
    model = ScriptedModel({"day": "2026-03-04", "guests": 9}, {"day": "2026-03-04", "guests": 8})
    assert await model.ask("Book", output=Booking) == Booking(day=datetime.date(2026, 3, 4), guests=8)
    assert "guests: a table seats 8" in model.requests[1].prompt


@pytest.mark.parametrize(
    ("output", "reply", "value"), [(Point, {"x": 1}, Point(1)), (list[int], [], []), ({"type": "null"}, "null", None)]
)
async def test_any_type_or_schema_can_be_the_output(output, reply, value):
    assert await ScriptedModel(reply).ask("Go", output=output) == value


async def test_a_type_need_not_be_hashable_and_what_is_no_type_is_a_usage_error():
    assert await ScriptedModel(3).ask("Go", output=Annotated[int, {"unit": "days"}]) == 3
    with pytest.raises(hames.UsageError, match="is neither"):
        await ScriptedModel().ask("Go", output=["yes", "no"])


async def test_the_schema_of_a_type_does_not_depend_on_what_was_asked_before():
    model = ScriptedModel("a", "a")
    await model.ask("Go", output=Literal["a", "b"])
    await model.ask("Go", output=Literal["b", "a"])
    assert [request.output_schema["enum"] for request in model.requests] == [["a", "b"], ["b", "a"]]


async def test_a_fallback_is_another_model(server):
    server.script(fails(401))
    model = hames.Model("m", base_url=server.url, fallback=ScriptedModel("spare"))
    assert await model.ask("Hello") == "spare"


async def test_a_script_can_fail_and_says_when_it_has_ended():
    model = ScriptedModel(hames.ModelError("busy", code="overloaded", retryable=True), "ok")
    assert await model.ask("Hello") == "ok"
    with pytest.raises(hames.ModelError, match="no reply for request 3"):
        await model.ask("Hello")


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({}, "model: Field required"),
        ({"model": "m", "base_url": "localhost:8000"}, "base_url: .*http or https"),
        ({"model": "m", "api_key": "secret\nX: 1"}, "api_key: .*header cannot carry"),
        ({"model": "m", "rmp": 5}, "rmp"),
        ({"model": "m", "fallback": "small"}, r"another hames\.Model"),
    ],
)
def test_a_bad_entry_names_its_key_and_no_secret(entry, complaint):
    with pytest.raises(hames.UsageError, match=complaint) as raised:
        hames.Model(**entry)
    assert "secret" not in str(raised.value)


async def test_a_long_conversation_is_stored_in_linear_space(models, server, rig):
    server.script(lambda _: "ok")
    history, sizes = [system_message("Be brief.")], []

    async def body(scope):
        for number in range(100):
            history.append(user_message(f"Question {len(history)}, about order {number * 7919}"))
            history.append(assistant_message((await models.layer.chat(scope, "turn", history)).text))

    for _ in range(3):
        await models.run(body)
        [[size]] = await rig.store.database.read(
            "SELECT (SELECT sum(length(data)) FROM events) + (SELECT sum(length(data)) FROM blobs)"
        )
        sizes.append(size)
    assert sizes[2] - sizes[1] < 1.6 * sizes[0]
