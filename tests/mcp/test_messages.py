"""JSON-RPC on the wire: batches, alternative encodings and errors."""

import json
import tracemalloc

import httpx
import pytest

from tests.support.formats import (
    make_chat_usage,
    make_error_response,
    make_event,
    make_json_response,
    make_stream,
)
from tests.support.gateway import make_auth_headers

PING = {"jsonrpc": "2.0", "id": "ping", "method": "ping"}


def make_tool_call(request_id=1, tool="search"):
    return {
        "jsonrpc": "2.0",
        "id": request_id,
        "method": "tools/call",
        "params": {"name": tool, "arguments": {}},
    }


@pytest.fixture
def make_mcp_sender(make_gateway, model):
    """A factory that builds a gateway with an MCP service, and returns a function that sends it a body."""
    model.default = make_json_response({"jsonrpc": "2.0", "id": 1, "result": {}})

    def make_sender(limits, **service):
        gateway = make_gateway(limits, kind="mcp", **service)
        return lambda body, **options: gateway.request("/mcp", body, **options)

    return make_sender


async def test_batch_counts_each_tool_call_and_is_denied_atomically_with_every_id(make_mcp_sender, model):
    send = make_mcp_sender({"default_user": {"qpm": 3}})
    notification = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    client_response = {"jsonrpc": "2.0", "id": 9, "result": {}}
    assert (await send([make_tool_call(1), PING, make_tool_call(2), notification])).get_remaining(
        "requests"
    ) == 1
    denied = await send([make_tool_call(3), notification, client_response, PING, make_tool_call("four")])
    assert denied.status == 429
    assert [(message["id"], message["error"]["code"]) for message in denied.json] == [
        (3, 429),
        ("ping", 429),
        ("four", 429),
    ]
    assert ((await send(make_tool_call())).status, model.request_count) == (200, 2)


async def test_batch_is_forwarded_unmodified_with_session_id(make_gateway, upstream, serve):
    upstream.default = make_json_response([{"id": 1}, {"id": 2}]).with_headers({"mcp-session-id": "s1"})
    endpoints = {"library": {"url": f"{upstream.url}/mcp", "api_key": "operator"}}
    gateway = make_gateway({"service": {"qpm": 3}}, kind="mcp", route=["library"], endpoints=endpoints)
    body = json.dumps([make_tool_call(1), make_tool_call(2)], indent=1)
    headers = {**make_auth_headers("alice"), "mcp-session-id": "s1"}
    async with httpx.AsyncClient(base_url=await serve(gateway.app), headers=headers) as http_client:
        first_response, second_response = [await http_client.post("/mcp", content=body) for _ in range(2)]
    assert (first_response.json(), first_response.headers["mcp-session-id"]) == ([{"id": 1}, {"id": 2}], "s1")
    assert (second_response.status_code, upstream.request_count, upstream.last_request.body.decode()) == (
        429,
        1,
        body,
    )
    upstream_headers = upstream.last_request.headers
    assert (upstream_headers["mcp-session-id"], upstream_headers["authorization"]) == (
        "s1",
        "Bearer operator",
    )


async def test_batch_cannot_bypass_tool_limit(make_mcp_sender):
    send = make_mcp_sender({"tools": {"search": {"qpm": 2}}})
    assert (await send([make_tool_call(1), make_tool_call(2, "index")])).status == 200
    assert (await send([make_tool_call(3), make_tool_call(4)])).json[0]["error"]["data"]["level"] == "tool"
    assert [(await send(make_tool_call())).status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("limits", [{"service": {"qpm": 2}}, {"tools": {"search": {"qpm": 2}}}])
async def test_batch_larger_than_limit_is_not_retryable(make_mcp_sender, limits):
    denied = await make_mcp_sender(limits)([make_tool_call(index) for index in range(3)])
    assert denied.json[0]["error"]["data"]["code"] == "request_too_large"
    assert denied.headers["x-should-retry"] == "false"


async def test_batch_over_100_messages_is_rejected_and_consumes_nothing(make_mcp_sender, model):
    send = make_mcp_sender({"service": {"qpm": 100}})
    rejected, served = [await send([make_tool_call()] * count) for count in (101, 100)]
    assert (rejected.status, served.status, served.get_remaining("requests"), model.request_count) == (
        413,
        200,
        0,
        1,
    )
    assert "at most 100 messages" in rejected.json["error"]["message"]


@pytest.mark.parametrize(
    ("template", "status"), [(b"%s", 413), (b'{"method": "ping", "id": %s}', 200)], ids=["batch", "id"]
)
async def test_million_json_values_are_not_materialized(make_mcp_sender, template, status):
    send, body = make_mcp_sender({}), template % (b"[" + b"{}," * 10**6 + b"{}]")
    tracemalloc.start()
    try:
        response = await send(body)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (response.status, peak_bytes < 3 * len(body)) == (status, True)


@pytest.mark.parametrize(
    ("gateway_path", "url_path", "expected_path"),
    [
        ("/mcp", "", "/mcp"),
        ("/mcp", "/mcp/", "/mcp/"),
        ("/mcp", "/api/2.0/mcp/functions/main/ml", "/api/2.0/mcp/functions/main/ml"),
        ("/tools/library", "/mcp", "/mcp"),
    ],
)
async def test_upstream_url_path_is_used_verbatim(
    make_gateway, upstream, gateway_path, url_path, expected_path
):
    endpoints = {"library": {"url": upstream.url + url_path}}
    gateway = make_gateway(kind="mcp", paths=[gateway_path], route=["library"], endpoints=endpoints)
    assert ((await gateway.request(gateway_path, make_tool_call())).status, upstream.last_request.path) == (
        200,
        expected_path,
    )


async def test_request_charset_is_not_forwarded_to_upstream(make_mcp_sender, upstream):
    send = make_mcp_sender(
        {"tools": {"search": {"qpm": 0}}}, route=["remote"], endpoints={"remote": {"url": upstream.url}}
    )
    body = json.dumps(make_tool_call()).replace("search", "se+AGE-rch").encode()
    assert json.loads(body.decode("utf-7")) == make_tool_call()
    await send(body, headers={"content-type": "application/json; charset=utf-7"})
    assert upstream.last_request.headers["content-type"] == "application/json"


@pytest.mark.parametrize("request_id", [0, -1, "", "é", 1.5, 2**53 + 1, 10**30])
async def test_denial_echoes_request_id(make_mcp_sender, request_id):
    send = make_mcp_sender({"service": {"qpm": 1}})
    await send(make_tool_call())
    denied = await send(make_tool_call(request_id))
    assert (denied.json["id"], denied.json["jsonrpc"], denied.headers["retry-after"]) == (
        request_id,
        "2.0",
        "60",
    )


async def test_refusal_status_overrides_only_http_429(make_mcp_sender):
    send = make_mcp_sender({"service": {"qpm": 1}}, refusal_status=200, query=["alice"])
    await send(make_tool_call())
    responses = [await send(make_tool_call(), principal=principal) for principal in ("alice", "bob", None)]
    assert [(response.status, response.json["error"]["code"]) for response in responses] == [
        (200, 429),
        (403, 403),
        (401, 401),
    ]


@pytest.mark.parametrize("method", ["GET", "DELETE"])
async def test_stream_and_session_termination_requests_are_not_counted(make_mcp_sender, method):
    send = make_mcp_sender({"service": {"qpm": 1}})
    responses = [await send(b"", method=method), await send(make_tool_call()), await send(b"", method=method)]
    assert [response.status for response in responses] == [200, 200, 200]


TOOL_CALL_JSON = json.dumps(make_tool_call())
TOOL_CALL_VARIANTS = {
    "escaped method": TOOL_CALL_JSON.replace("tools/call", r"tools\/c\u0061ll").encode(),
    "escaped keys": TOOL_CALL_JSON.replace('"method"', r'"m\u0065thod"')
    .replace("search", r"s\u0065arch")
    .encode(),
    "no id": TOOL_CALL_JSON.replace('"id": 1, ', "").encode(),
    "duplicate method, tools/call last": TOOL_CALL_JSON.replace(
        '"method"', '"method": "ping", "method"'
    ).encode(),
    "duplicate method, tools/call first": TOOL_CALL_JSON.replace(
        '"params"', '"method": "ping", "params"'
    ).encode(),
    "duplicate name": TOOL_CALL_JSON.replace('"arguments"', '"name": "index", "arguments"').encode(),
    "duplicate params": f'{TOOL_CALL_JSON[:-1]}, "params": {{"name": "index"}}}}'.encode(),
    "capitalized key": TOOL_CALL_JSON.replace('"method"', '"method": "ping", "Method"').encode(),
    "name in a list": TOOL_CALL_JSON.replace('"search"', '["search"]').encode(),
    "positional params": json.dumps({**make_tool_call(), "params": ["search", {}]}).encode(),
    "nested batch": f"[[{TOOL_CALL_JSON}]]".encode(),
    "two documents": f"{json.dumps(PING)}\n{TOOL_CALL_JSON}".encode(),
    "NaN": TOOL_CALL_JSON.replace("{}", '{"x": NaN}').encode(),
    "BOM": TOOL_CALL_JSON.encode("utf-8-sig"),
    "UTF-16": TOOL_CALL_JSON.encode("utf-16"),
    "deep nesting": TOOL_CALL_JSON.replace("{}", "[" * 100_000 + "]" * 100_000).encode(),
}


@pytest.mark.parametrize("body", TOOL_CALL_VARIANTS.values(), ids=TOOL_CALL_VARIANTS)
async def test_alternative_encodings_and_headers_cannot_bypass_tool_limit(make_mcp_sender, model, body):
    send = make_mcp_sender({"tools": {"search": {"qpm": 1}}})
    await send(make_tool_call())
    response = await send(body, headers={"mcp-method": "ping", "mcp-name": "index"})
    assert (response.status in (400, 429), model.request_count) == (True, 1)


async def test_tool_arguments_may_use_json_rpc_field_names(make_mcp_sender):
    arguments = {"name": "x", "Name": "y", "method": "tools/call", "params": {"name": "search"}}
    send = make_mcp_sender({"tools": {"search": {"qpm": 0}}})
    assert (
        await send({**make_tool_call(), "params": {"name": "index", "arguments": arguments}})
    ).status == 200


@pytest.mark.parametrize(
    ("body", "code"),
    [(b"", -32700), (b"{", -32700), (b"7", -32600), ({**make_tool_call(), "params": None}, -32600)],
)
async def test_invalid_json_rpc_returns_standard_error_code(make_mcp_sender, body, code):
    response = await make_mcp_sender({})(body)
    assert (response.status, response.json["error"]["code"]) == (400, code)


async def test_failed_tool_call_is_not_retried_and_its_status_is_forwarded(make_mcp_sender, model):
    model.enqueue_responses(make_error_response(503))
    assert ((await make_mcp_sender({})(make_tool_call())).status, model.request_count) == (503, 1)


async def test_unreachable_upstream_returns_json_rpc_error(make_mcp_sender, unreachable_url):
    response = await make_mcp_sender({}, route=["library"], endpoints={"library": {"url": unreachable_url}})(
        make_tool_call(7)
    )
    assert (response.status, response.json["id"], response.json["error"]["code"]) == (502, 7, 502)


async def test_interrupted_upstream_stream_ends_with_json_rpc_error(make_mcp_sender, upstream):
    upstream.default = make_stream(
        make_event({"jsonrpc": "2.0", "method": "notifications/progress"}), OSError()
    )
    response = await make_mcp_sender({}, route=["library"], endpoints={"library": {"url": upstream.url}})(
        make_tool_call(7)
    )
    last_event = response.body.strip().split(b"\n\n")[-1]
    assert b"event: error" not in last_event
    message = json.loads(last_event.partition(b"data: ")[2])
    assert (message["id"], message["error"]["code"]) == (7, 502)


async def test_tool_result_usage_is_not_charged_as_tokens(make_mcp_sender, model):
    model.default = make_json_response(
        {"jsonrpc": "2.0", "id": 1, "result": {}, "usage": make_chat_usage(900, 900)}
    )
    send = make_mcp_sender({}, endpoints={"app": {"tpm": 1000}})
    assert [(await send(make_tool_call())).status for _ in range(3)] == [200] * 3


@pytest.mark.parametrize("method", ["PUT", "GET"])
async def test_tool_call_is_counted_for_any_http_method(make_mcp_sender, model, method):
    response = await make_mcp_sender({"tools": {"search": {"qpm": 0}}})(make_tool_call(), method=method)
    assert (response.status, model.request_count) == (403, 0)
