"""A managed gateway on SQLite, and HTTP clients for its console."""

from contextlib import AsyncExitStack

import httpx
import pytest

from tests.console.client import ConsoleClient
from tests.support.databases import open_database
from tests.support.managed_gateway import clock, managed_gateway, open_managed_gateway  # noqa: F401


@pytest.fixture
def database(request, tmp_path):
    return open_database(getattr(request, "param", "sqlite"), tmp_path, request.config)


@pytest.fixture
async def open_console():
    """`await open_console(gateway, "alice")` returns a signed-in client. With None, it is unauthenticated."""
    async with AsyncExitStack() as clients:

        async def open_client(gateway, name="erin", *, root_path="", url="http://gateway.test"):
            transport = httpx.ASGITransport(gateway.app, root_path=root_path)
            client = httpx.AsyncClient(
                transport=transport, base_url=f"{url}{root_path}/gateway", headers={"origin": url}
            )
            console = ConsoleClient(await clients.enter_async_context(client))
            if name:
                assert (await console.post("/sign-in", key=f"{name}-key")).status_code == 303
            return console

        yield open_client
