"""The policy is tested as a function. The only server that is ever asked is the test's own."""

import pytest
from aiohttp import web

from hames.errors import ToolError
from hames.tools.transports.egress import EgressPolicy

PRIVATE = "127.0.0.1 127.8.8.8 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255"
PRIVATE += " ::1 :: fe80::1 fd00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:7f00:1::"


@pytest.mark.parametrize("address", PRIVATE.split())
def test_private_addresses_are_denied(address):
    assert not EgressPolicy([]).permits("example.com", address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"])
def test_public_addresses_are_permitted(address):
    assert EgressPolicy([]).permits("example.com", address)


@pytest.mark.parametrize("host", ["127.1", "2130706433", "0x7f000001", "0177.0.0.1", "::ffff:7f00:1"])
def test_other_spellings_of_an_address_are_denied(host):
    with pytest.raises(ToolError, match=r"\[egress\] allow"):
        EgressPolicy([]).check_literal(host)


def test_hosts_globs_and_networks_can_be_allowed():
    policy = EgressPolicy(["wiki.corp", "*.internal", "10.1.0.0/16", "[::1]"])
    assert policy.permits("Wiki.Corp.", "10.9.9.9")
    assert policy.permits("a.internal", "192.168.0.1")
    assert policy.permits("any", "10.1.2.3")
    assert policy.permits("::1", "::1")
    assert not policy.permits("wiki.corp.example.com", "10.2.0.1")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_url_from_data_cannot_reach_loopback_even_after_a_trusted_one_did(desk, site, host):
    site.routes["/"] = "hello"
    await desk.open()
    url = f"http://{host}:{site.port}/"
    assert (await desk.get(url, trusted=True))["output"] == "hello"
    assert (await desk.get(url))["error"]["code"] == "egress_denied"
    assert len(site.received) == 1


async def test_an_allowed_host_can_be_reached(desk, site):
    site.routes["/页 1"] = "hello"
    await desk.open(settings='egress.allow = ["127.0.0.1"]')
    assert (await desk.get(f"{site.url}/页 1"))["output"] == "hello"


@pytest.mark.parametrize("url", ["file:///notes.txt", "example.com", "http://", "http://a:b/", None, 7])
async def test_only_http_urls_are_fetched(desk, url):
    await desk.open()
    assert (await desk.get(url))["error"]["code"] == "bad_url"


def moved_to(url):
    return lambda _: web.Response(status=302, headers={"Location": url})


async def test_a_redirect_is_data_unless_it_stays_on_the_same_origin(desk, site, other_site):
    site.routes = {
        "/near": moved_to("/here"),
        "/here": "here",
        "/far": moved_to(other_site.url),
        "/loop": moved_to("loop"),
    }
    await desk.open()
    assert (await desk.get(f"{site.url}/near", trusted=True))["output"] == "here"
    assert (await desk.get(f"{site.url}/far", trusted=True))["error"]["code"] == "egress_denied"
    assert (await desk.get(f"{site.url}/loop", trusted=True))["error"]["code"] == "too_many_redirects"
    assert other_site.received == []


async def test_credentials_do_not_follow_a_redirect_to_another_origin(desk, site, other_site):
    site.routes["/"], other_site.routes["/"] = moved_to(other_site.url), "there"
    await desk.open(settings='egress.allow = ["127.0.0.1"]')
    assert (await desk.get(site.url, headers={"X-Api-Key": "k", "Authorization": "k"}))["output"] == "there"
    assert not {"X-Api-Key", "Authorization"} & set(other_site.received[0].headers)
