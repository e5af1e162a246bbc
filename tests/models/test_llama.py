"""Against a real llama.cpp server."""

import pytest

from hames.errors import ModelError
from hames.models.tokens import estimate_request
from support.llama import SMALL_ENTRY
from support.model_rig import TONE, WEATHER

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
async def test_text_and_checked_json(models, llama_url, stream):
    models.configure(base_url=llama_url, stream=stream, temperature=0, headers={"Connection": "close"})
    text = await models.ask("What is the capital of France?", max_tokens=16)
    [attempt] = (await models.detail())["attempts"]
    assert ("Paris" in text, "usage_estimated" in attempt) == (True, False)
    assert models.shown("token") == (text if stream else "")
    schema = TONE | {"additionalProperties": False}
    assert (await models.ask("Rate the tone: I love it", output_schema=schema))["tone"] in ("good", "bad")
    assert (await models.detail())["defence"] == "none"


async def test_the_server_says_when_a_prompt_is_too_long(models, llama_url):
    models.configure(base_url=llama_url)
    with pytest.raises(ModelError) as raised:
        await models.ask("word " * 9000)
    assert raised.value.code == "context_overflow"


async def test_the_embedded_model_chooses_by_schema(models):
    pytest.importorskip("xllamacpp", reason="the 'local' extra is not installed")
    models.configure(**SMALL_ENTRY, base_url=None, temperature=0, max_tokens=100)
    tool = WEATHER | {"input_schema": {"required": ["city"], "properties": {"city": {"enum": ["Oslo"]}}}}
    reply = await models.chat(tools=[tool], output_schema={"enum": ["hello"]})
    assert [(call.name, call.args) for call in reply.tool_calls] == [("weather", {"city": "Oslo"})] or (
        reply.output == "hello"
    )
    assert (reply.usage.usd, "127.0.0.1" in str(await models.detail())) == (0, False)


@pytest.mark.parametrize(
    "text",
    [
        "Please summarise the quarterly report for the board, and mention the drop in northern sales. " * 2,
        '{"id": 48213, "items": [{"sku": "A-17", "price": 19.99}], "at": "2026-03-04T10:00:00Z"}' * 2,
        "def add(left, right):\n    return left + right\n" * 4,
        "请总结上周各地区的销售情况，并把报告发给运营团队。" * 2,
    ],
    ids=["prose", "json", "code", "chinese"],
)
async def test_the_estimate_is_near_a_real_count(models, llama_url, text):
    models.configure(base_url=llama_url, max_tokens=1)
    template, whole = [
        (await models.chat([{"role": "user", "content": each}])).usage.input_tokens for each in ("", text)
    ]
    ratio = estimate_request([{"content": text}]) / (whole - template)
    assert 0.75 <= ratio <= 1.6
