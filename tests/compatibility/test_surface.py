"""The public names of version 0.1.0. An addition passes and a removal fails. See `generate.py`.

`test_storage.py` covers Prometheus names and labels, and the headers and error codes of limits.
The tests that have no fixture pass on version 0.1.0 too.
"""

import asyncio
import json

import pytest

from gateway_middleware import create_app
from tests.compatibility.comparison import assert_compatible
from tests.compatibility.scenario import (
    load_fixture,
    restore_databases,
    run_gateway,
    run_lifespan,
    send_invalid_requests,
)
from tests.compatibility.surface import describe_cli, describe_config, describe_openapi, describe_python
from tests.support.asgi_client import AsgiRequest
from tests.support.clock import wait_until
from tests.support.formats import CHAT_PATH, make_chat_request, make_completion
from tests.support.gateway import GatewayHarness, make_auth_headers, make_chat_config


def find_removed(section, actual):
    """Return the `(owner, feature)` pairs of `section` in the fixture that `actual` lacks."""
    expected = load_fixture("surface.json")[section]
    return [
        (owner, name) for owner in expected for name in expected[owner] if name not in actual.get(owner, ())
    ]


@pytest.mark.parametrize(
    ("section", "describe_section"),
    [("python", describe_python), ("config", describe_config), ("cli", describe_cli)],
)
def test_no_public_name_is_removed(section, describe_section):
    assert find_removed(section, describe_section()) == []


async def test_no_openapi_name_is_removed(tmp_path):
    async with run_gateway({"dir": str(tmp_path)}) as gateway:
        document = await gateway.request_json("GET", "/openapi.json")
    assert find_removed("openapi", describe_openapi(document)) == []


async def test_errors_keep_their_status_code_and_envelope(tmp_path):
    restore_databases(tmp_path)
    async with run_gateway({"dir": str(tmp_path)}) as gateway:
        assert_compatible(await send_invalid_requests(gateway), load_fixture("errors.json"))


async def test_upstream_timeout_keeps_its_error_code(upstream):
    endpoints = {"slow": {"url": upstream.url, "read_timeout": 0.05}}
    gateway = GatewayHarness(make_chat_config(endpoints=endpoints, route=["slow"]))
    upstream.enqueue_responses(make_completion().with_prefix(asyncio.Event()))
    async with run_lifespan(gateway.app):
        response = await gateway.chat()
    assert (response.status, response.error["code"]) == (504, "upstream_timeout")


async def test_unavailable_store_keeps_its_error_code(unreachable_url):
    storage = {"counters": unreachable_url.replace("http", "redis"), "on_failure": "deny"}
    gateway = GatewayHarness(make_chat_config({"service": {"qpm": 1}}, top_level={"storage": storage}))
    async with run_lifespan(gateway.app):
        response = await gateway.chat()
    assert (response.status, response.error["code"]) == (503, "store_unavailable")


async def test_no_access_log_field_is_removed(upstream, capfd):
    endpoints = {"primary": {"url": upstream.url, "qpm": 0}, "fallback": {"url": upstream.url}}
    app = create_app(
        make_chat_config({"default_user": {"qpm": 1}}, endpoints=endpoints, route=list(endpoints))
    )
    upstream.enqueue_responses(make_completion().with_headers({"x-request-id": "upstream-1"}))
    lines = []

    def read_log_lines():
        lines.extend(map(json.loads, capfd.readouterr().out.splitlines()))
        return len(lines) == 2

    async with run_lifespan(app):
        for _ in range(2):
            await AsgiRequest(app, CHAT_PATH, make_chat_request(), headers=make_auth_headers("alice"))
        await wait_until(read_log_lines)

    common = {"time", "request_id", "method", "path", "status", "duration_ms", "complete", "client"}
    assert set(lines[0]) >= common | {"principal", "service", "endpoint", "overflow", "upstream_request_id"}
    assert set(lines[0]) >= {"input_tokens", "output_tokens", "cached_tokens"}
    assert set(lines[1]) >= common | {"principal", "service", "code", "level"}
