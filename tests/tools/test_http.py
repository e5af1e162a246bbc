import email
import email.policy
import gzip
import hashlib
import json
from urllib.parse import parse_qs, urlsplit

import pytest
from aiohttp import web

from hames.journal.values import File


def tool(site, path="/t", **keys):
    return {"name": "t", "endpoint": site.url + path, "effect": "read", "retries": 0, **keys}


async def test_a_placeholder_takes_one_segment_and_the_rest_go_as_json(desk, site):
    site.routes["*"] = {"ok": True}
    await desk.open(tool(site, "/orders/{id}/notes?v=2"))
    assert await desk.output("t", {"id": "../a b/?x=1#订单", "text": "hi"}) == {"ok": True}
    [request] = site.received
    assert request.target == "/orders/..%2Fa%20b%2F%3Fx%3D1%23%E8%AE%A2%E5%8D%95/notes?v=2"
    assert (request.method, request.json) == ("POST", {"text": "hi"})


@pytest.mark.parametrize("args", [{"id": ".."}, {"id": "."}, {"id": ""}, {}])
async def test_a_placeholder_cannot_name_another_path(desk, site, args):
    await desk.open(tool(site, "/orders/{id}", effect="once", method="DELETE"))
    assert (await desk.error("t", args))["code"] == "bad_arguments"
    assert site.received == []


async def test_a_get_sends_its_arguments_as_a_query(desk, site):
    site.routes["/t"] = []
    await desk.open(tool(site, method="get"))
    await desk.output("t", {"q": "a&b=c d", "tags": ["x", "y"], "on": True, "none": None, "deep": {"a": 1}})
    query = parse_qs(urlsplit(site.received[0].target).query)
    assert json.loads(query.pop("deep")[0]) == {"a": 1}
    assert query == {"q": ["a&b=c d"], "tags": ["x", "y"], "on": ["true"]}


async def test_headers_hold_secrets_and_templates_and_the_journal_holds_no_secret(desk, site):
    site.routes["/t"] = lambda request: {"echo": request.headers["Authorization"]}
    desk.write(".env", "PAY_KEY=sk-very-secret")
    await desk.open(tool(site, headers={"Authorization": "Bearer ${PAY_KEY}", "X-Note": "{{ args.note }}"}))
    run = await desk.call("t", {"note": "${PAY_KEY} {{ 1 }}"})
    assert site.received[0].headers["Authorization"] == "Bearer sk-very-secret"
    assert site.received[0].headers["X-Note"] == "${PAY_KEY} {{ 1 }}"
    assert "sk-very-secret" not in repr(await desk.rig.events(run))


async def test_a_line_break_cannot_add_a_header(desk, site):
    await desk.open(tool(site, effect="once", headers={"X-Note": "{{ args.note }}"}))
    assert "X-Note" in (await desk.error("t", {"note": "a\r\nX-Admin: 1"}))["message"]
    run = await desk.get(site.url, headers={"X-Note": "a\nX-Admin: 1"}, trusted=True)
    assert run["error"]["code"] == "bad_arguments"
    assert site.received == []


async def test_the_trace_context_names_the_run_and_the_step(desk, site):
    site.routes["/t"] = {}
    await desk.open(tool(site))
    uid = (await desk.rig.record(await desk.call("t"))).uid
    span = hashlib.sha256(f"{uid}call".encode()).hexdigest()[:16]
    assert len(uid) == 32
    assert site.received[0].headers["traceparent"] == f"00-{uid}-{span}-01"


@pytest.mark.parametrize(
    ("content_type", "body", "output"),
    [
        ("application/json", b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        ("application/problem+json", b"[1]", [1]),
        ("text/plain", b"123", "123"),
        ("text/html; charset=gbk", "你好".encode("gbk"), "你好"),
        ("application/json", b"", None),
    ],
)
async def test_replies_become_values(desk, site, content_type, body, output):
    site.routes["/t"] = lambda _: web.Response(body=body, headers={"Content-Type": content_type})
    await desk.open(tool(site))
    assert await desk.output("t") == output


@pytest.mark.parametrize("content_type", ["text/html", "text/html; charset=utf-8", "text/html; charset=unheard-of"])
async def test_text_that_does_not_decode_is_kept_whole_as_a_file(desk, site, content_type):
    page = '<meta charset="gbk">你好'.encode("gbk")
    site.routes = {"/t": lambda _: web.Response(body=page, headers={"Content-Type": content_type}), "/up": {}}
    await desk.open(tool(site), tool(site, "/up", name="upload", encoding="multipart"))
    await desk.output("upload", {"page": await desk.output("t")})
    assert page in site.received[1].body


async def test_a_binary_reply_is_a_file_that_a_multipart_tool_can_upload(desk, site):
    picture = bytes(range(256)) * 100
    headers = {"Content-Type": "image/png", "Content-Disposition": 'attachment; filename="../../chart.png"'}
    site.routes = {"/t": lambda _: web.Response(body=picture, headers=headers), "/up": {}}
    await desk.open(tool(site), tool(site, "/up", name="upload", encoding="multipart"))
    result = (await desk.call("t"))["output"]
    assert result["display"] == "chart.png (image/png, 25,600 bytes)"

    await desk.output("upload", {"images": [result["output"], File(b"x", 'a"\r\n图.txt')], "note": "你好", "n": 2})
    request = site.received[1]
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    parts = list(email.message_from_bytes(head + request.body, policy=email.policy.HTTP).iter_parts())
    assert [part.get_filename() for part in parts] == ["chart.png", "a%22%0D%0A图.txt", None, None]
    assert [part.get_payload(decode=True) for part in parts] == [picture, b"x", "你好".encode(), b"2"]


async def test_a_form_is_encoded_as_one(desk, site):
    site.routes["/t"] = {}
    await desk.open(tool(site, encoding="form"))
    await desk.output("t", {"a": "x&y=z", "b": [1, 2]})
    assert parse_qs(site.received[0].body.decode()) == {"a": ["x&y=z"], "b": ["1", "2"]}


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(b"x" * 65536)


def bomb(_):
    return web.Response(body=gzip.compress(b"0" * 5_000_000), headers={"Content-Encoding": "gzip"})


@pytest.mark.parametrize("route", [lambda _: web.Response(body=b"x" * 100_001), endless, bomb])
async def test_a_reply_past_the_limit_is_refused_and_not_fetched_again(desk, site, route):
    site.routes["/t"] = route
    await desk.open(tool(site, retries=3), settings="tools.max_reply_bytes = 100_000")
    assert (await desk.error("t"))["code"] == "reply_too_large"
    assert len(site.received) == 1


async def test_a_reply_that_is_cut_short_is_no_result(desk, site):
    async def cut(request):
        response = web.StreamResponse(headers={"Content-Length": "100", "Content-Type": "text/plain"})
        await response.prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    site.routes["/t"] = cut
    await desk.open(tool(site))
    assert (await desk.error("t"))["code"] == "connection_lost"


async def test_a_read_is_retried_on_5xx_and_429_but_not_on_other_4xx(desk, site):
    site.routes["/t"] = site.in_turn(503, 429, {"ok": 1}, lambda _: web.Response(status=403, text="no\nentry"))
    await desk.open(tool(site, retries=3))
    assert await desk.output("t") == {"ok": 1}
    assert (await desk.error("t"))["message"] == f"POST {site.url}/t answered 403: no entry"
    assert len(site.received) == 4


async def test_cookies_do_not_carry_over_between_calls(desk, site):
    site.routes["/t"] = lambda _: web.Response(headers={"Set-Cookie": "session=alice"})
    await desk.open(tool(site) | {"endpoint": f"http://localhost:{site.port}/t"})
    await desk.output("t")
    await desk.output("t")
    assert "Cookie" not in site.received[1].headers


@pytest.mark.parametrize(
    ("retry_after", "requests"),
    [("3600", 1), ("Fri, 01 Jan 2100 00:00:00 GMT", 1), ("Sat, 01 Jan 2000 00:00:00 GMT", 2), ("soon", 2)],
)
async def test_a_call_is_not_retried_when_it_is_told_to_wait_long(desk, site, retry_after, requests):
    site.routes["/t"] = lambda _: web.Response(status=429, headers={"Retry-After": retry_after})
    await desk.open(tool(site, retries=1))
    assert ((await desk.error("t"))["code"], len(site.received)) == ("http_error", requests)
