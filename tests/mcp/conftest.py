"""A real MCP server behind a gateway, and real MCP clients."""

from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer
from starlette.applications import Starlette

from gateway_middleware import GatewayMiddleware
from tests.support.gateway import make_auth_headers, make_chat_config


class McpHarness:
    """An MCP server that records its invocations, and a factory for clients that connect to `url`."""

    def __init__(self, mode, **settings):
        self.mode = mode
        self.invocations = []
        self.server = server = MCPServer("library", log_level="CRITICAL", **settings)

        @server.tool()
        def search(query: str = "") -> str:
            self.invocations.append("search")
            return f"Found {query}"

        @server.tool()
        async def index(context: Context) -> str:
            self.invocations.append("index")
            for progress in (1, 2):
                await context.report_progress(progress, 2)
            return "Indexed"

        @server.resource("notes://today")
        def read_notes() -> str:
            self.invocations.append("today")
            return "Nothing new"

        @server.prompt()
        def greet() -> str:
            self.invocations.append("greet")
            return "Say hello"

    @asynccontextmanager
    async def connect(self, principal="alice", *, transport=None, url=None):
        async with (
            httpx2.AsyncClient(
                headers=make_auth_headers(principal), transport=transport, timeout=10
            ) as http_client,
            Client(
                streamable_http_client(url or self.url, http_client=http_client), mode=self.mode
            ) as client,
        ):
            yield client

    async def count_admitted(self, call_count, principal="alice", tool="search"):
        """Return how many of `call_count` tool calls on one connection succeed. Only 429 is suppressed."""
        admitted_count = 0
        async with self.connect(principal) as client:
            for _ in range(call_count):
                try:
                    admitted_count += not (await client.call_tool(tool)).is_error
                except MCPError as error:
                    if error.code != 429:
                        raise
        return admitted_count


@pytest.fixture(params=["auto", "legacy"], ids=["sessionless", "session"])
def make_harness(request):
    """A factory for an `McpHarness` whose clients use the sessionless or the legacy session protocol."""
    return lambda **settings: McpHarness(request.param, **settings)


@pytest.fixture(params=["wrapped", "url"])
def start_harness(request, make_harness, serve, clock):
    """A factory that starts an `McpHarness` behind a gateway. Its `direct_url` bypasses the gateway."""

    async def start(limits, *, clock=clock, json_response=False, **settings):
        harness = make_harness()
        app = harness.server.streamable_http_app(json_response=json_response)
        harness.direct_url = f"{await serve(app, lifespan='on' if request.param == 'url' else 'off')}/mcp"
        if request.param == "url":
            app = Starlette()
            settings |= {"route": ["library"], "endpoints": {"library": {"url": harness.direct_url}}}
        gateway = GatewayMiddleware(app, make_chat_config(limits, kind="mcp", **settings), clock=clock)
        harness.url = f"{await serve(gateway)}/mcp"
        return harness

    return start
