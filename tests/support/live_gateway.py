"""A real gateway that sells capacity, for the tests of the management methods and of the CLI."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from gateway_middleware import GatewayMiddleware
from tests.support.clock import Clock
from tests.support.formats import make_completion
from tests.support.gateway import make_chat_config
from tests.support.model import MockModel
from tests.support.server import run_server

START = datetime(2030, 1, 31, 12, tzinfo=UTC)
DAY = 86_400


def make_live_config(storage_directory, **top_level_keys):
    """alice is the admin. bob is in the workspace `research`, and carol in two limited groups."""
    llama = {
        "tokens_per_unit": 4_800,
        "output_weight": 4,
        "cached_weight": 0,
        "unit_price": {1: "60.00", 3: "51.00"},
        "max_units": 1_000,
    }
    return make_chat_config(
        {"service": {"qpm": 600}, "groups": {"red": {"qpm": 10}, "blue": {"qpm": 30}}},
        groups={"carol": ["red", "blue"]},
        route=["reserved:llama-4", "app"],
        top_level={
            "admins": ["alice"],
            "workspaces": {"research": {"members": ["bob"]}},
            "models": {"llama-4": llama, "meta/scout:8b": llama},
            "storage": {"dir": str(storage_directory)},
            **top_level_keys,
        },
    )


class LiveGateway:
    """The gateway at `url`, on `clock`. It truncates its next `responses_to_drop` responses to writes."""

    def __init__(self, config):
        self.clock = Clock(START.timestamp())
        self.responses_to_drop = 0
        self.url = None
        self._app = GatewayMiddleware(MockModel(make_completion()), config, clock=self.clock)
        self.prices = self._app.gateway.snapshot.file_config.models["llama-4"].unit_price

    async def __call__(self, scope, receive, send):
        if not self.responses_to_drop or scope.get("method", "GET") == "GET" or "/preview" in scope["path"]:
            await self._app(scope, receive, send)
            return
        self.responses_to_drop -= 1

        async def send_headers_only(message):
            if message["type"] == "http.response.start" and message["status"] != 204:
                await send(message)

        # uvicorn closes the connection of an app that returns with its body unsent, and sends a 500
        # for one that sends nothing.
        await self._app(scope, receive, send_headers_only)


@asynccontextmanager
async def run_live_gateway(storage_directory, **top_level_keys):
    live_gateway = await asyncio.to_thread(LiveGateway, make_live_config(storage_directory, **top_level_keys))
    async with run_server(live_gateway) as live_gateway.url:
        yield live_gateway
