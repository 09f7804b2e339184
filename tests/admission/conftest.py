from contextlib import AsyncExitStack

import pytest

from tests.limiter.conftest import (  # noqa: F401
    cluster_url,
    redis_server,
    redis_url,
    sentinel_url,
    storage,
    tls_url,
)


@pytest.fixture
async def start_gateway(storage, make_gateway):  # noqa: F811
    """A factory that starts a gateway from `make_chat_config` arguments, parametrized by counter store."""
    async with AsyncExitStack() as stack:

        async def start(*args, top_level=None, **kwargs):
            gateway = make_gateway(*args, top_level={"storage": storage, **(top_level or {})}, **kwargs)
            await gateway.app.gateway.store.start()
            stack.push_async_callback(gateway.app.gateway.close)
            return gateway

        yield start
