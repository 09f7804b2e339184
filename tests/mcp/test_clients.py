"""The unmodified `mcp` package, as server and as client, over real sockets."""

import asyncio

import httpx2
import pytest
from mcp import MCPError
from starlette.applications import Starlette
from starlette.routing import Mount

from gateway_client import RetryPolicy
from gateway_client.httpx2 import AsyncRetryTransport
from gateway_middleware import GatewayMiddleware
from tests.support.gateway import make_chat_config


async def run_all_operations(client):
    progress = []

    async def record_progress(completed, total, message):
        progress.append(completed)

    responses = [
        await client.list_tools(),
        await client.call_tool("search", {"query": "é"}),
        await client.call_tool("index", progress_callback=record_progress),
        await client.call_tool("missing"),
        await client.read_resource("notes://today"),
        await client.get_prompt("greet"),
    ]
    return client.protocol_version, progress, [response.model_dump() for response in responses]


@pytest.mark.parametrize("json_response", [False, True], ids=["streamed", "json"])
async def test_responses_are_identical_with_and_without_gateway(start_harness, json_response):
    harness = await start_harness({"default_user": {"qpm": 5}}, json_response=json_response)
    async with harness.connect() as gateway_client, harness.connect(url=harness.direct_url) as direct_client:
        results = await run_all_operations(gateway_client)
        assert results == await run_all_operations(direct_client)
    assert results[1] == ([] if json_response else [1, 2])


async def test_only_tool_resource_and_prompt_requests_are_limited(start_harness):
    harness = await start_harness({"default_user": {"qpm": 3}}, endpoints={"app": {"qpm": 3}})
    async with harness.connect() as client:
        for list_items in (client.list_tools, client.list_resources, client.list_prompts):
            await list_items()
        await client.call_tool("search")
        await client.read_resource("notes://today")
        await client.get_prompt("greet")
        for operation in (
            client.call_tool("search"),
            client.read_resource("notes://today"),
            client.get_prompt("greet"),
        ):
            with pytest.raises(MCPError, match="3 of 3 requests"):
                await operation
    async with harness.connect() as second_client:
        assert len((await second_client.list_tools()).tools) == 2
    assert harness.invocations == ["search", "today", "greet"]


@pytest.mark.parametrize("status", [429, 200])
async def test_denial_fails_one_call_and_connection_can_retry_after_delay(start_harness, clock, status):
    harness = await start_harness({"default_user": {"qpm": 1}}, refusal_status=status)
    async with harness.connect() as client:
        await client.call_tool("search")
        clock.advance(20)
        with pytest.raises(MCPError) as exc_info:
            await client.call_tool("search")
        data = exc_info.value.data
        assert (exc_info.value.code, data["level"], data["retry_after"]) == (429, "default_user", 40)
        clock.advance(data["retry_after"])
        assert not (await client.call_tool("search")).is_error


async def test_every_limit_level_applies(start_harness):
    limits = {
        "service": {"qpm": 16},
        "default_user": {"qpm": 1},
        "users": {"alice": {"qpm": 2}},
        "groups": {"lab": {"qpm": 3}},
        "per_member": {"pro": {"qpm": 4}},
        "service_principals": {"etl": {"qpm": 99}},
    }
    harness = await start_harness(limits, groups={"bob": ["lab"], "carol": ["lab"], "dave": ["pro"]})
    principals = ("erin", "alice", "bob", "carol", "dave", "etl")
    assert [await harness.count_admitted(7, principal) for principal in principals] == [1, 2, 3, 0, 4, 6]
    assert len(harness.invocations) == 16


async def test_tool_limit_is_per_principal_and_applies_with_other_limits(start_harness):
    harness = await start_harness({"default_user": {"qpm": 5}, "tools": {"search": {"qpm": 2}}})
    assert [await harness.count_admitted(6), await harness.count_admitted(6, tool="index")] == [2, 3]
    assert await harness.count_admitted(3, "bob") == 2


async def test_zero_tool_limit_denies_only_that_tool(start_harness):
    harness = await start_harness({"tools": {"search": {"qpm": 0}}})
    async with harness.connect() as client:
        with pytest.raises(MCPError, match="no access") as exc_info:
            await client.call_tool("search")
        await client.call_tool("index")
    assert (exc_info.value.code, harness.invocations) == (403, ["index"])


@pytest.mark.parametrize(
    ("principal", "expected_message"), [("mallory", "key is missing or unknown"), ("bob", "may not query")]
)
async def test_unauthorized_client_receives_reason(start_harness, principal, expected_message):
    harness = await start_harness({}, query=["alice"])
    with pytest.RaisesGroup(
        pytest.RaisesExc(MCPError, match=expected_message), flatten_subgroups=True, allow_unwrapped=True
    ):
        await harness.count_admitted(1, principal)


async def test_retry_transport_completes_every_call_exactly_once(start_harness):
    harness = await start_harness({"tools": {"search": {"requests": "3/second"}}}, clock=None)
    statuses = []

    class RecordingTransport(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            statuses.append(response.status_code)
            return response

    async with harness.connect(transport=AsyncRetryTransport(RecordingTransport())) as client:
        responses = await asyncio.gather(
            *(client.call_tool("search", {"query": f"q{index}"}) for index in range(5))
        )
    assert [response.content[0].text for response in responses] == [f"Found q{index}" for index in range(5)]
    assert (len(harness.invocations), 429 in statuses) == (5, True)


async def test_retry_deadline_fails_one_call_and_keeps_connection_open(start_harness):
    harness = await start_harness({"tools": {"search": {"qpm": 1}}})
    async with harness.connect(transport=AsyncRetryTransport(retry=RetryPolicy(deadline=1))) as client:
        await client.call_tool("search")
        with pytest.raises(MCPError, match="Tool 'search'"):
            await client.call_tool("search")
        assert not (await client.call_tool("index")).is_error


async def test_retrying_tool_call_does_not_block_other_messages(start_harness):
    harness = await start_harness({"tools": {"search": {"qpm": 1}}})
    denied = asyncio.Event()

    class RecordingTransport(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            if response.status_code == 429:
                denied.set()
            return response

    async with (
        asyncio.timeout(5),
        harness.connect(transport=AsyncRetryTransport(RecordingTransport())) as client,
    ):
        await client.call_tool("search")
        retrying_call = asyncio.create_task(client.call_tool("search"))
        try:
            await denied.wait()
            for _ in range(2):
                await client.list_prompts()
                await client.call_tool("index")
        finally:
            retrying_call.cancel()
    assert harness.invocations == ["search", "index", "index"]


async def test_call_redirected_to_mounted_server_is_counted_once(make_harness, serve, clock):
    harness = make_harness()
    mount = Mount("/mcp", harness.server.streamable_http_app(streamable_http_path="/"))
    app = Starlette(routes=[mount], lifespan=lambda _: harness.server.session_manager.run())
    config = make_chat_config({"default_user": {"qpm": 4}, "tools": {"search": {"qpm": 4}}}, kind="mcp")
    harness.url = f"{await serve(GatewayMiddleware(app, config, clock=clock))}/mcp"
    assert await harness.count_admitted(6) == 4
