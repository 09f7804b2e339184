"""A gateway with one service, `chat`, in front of a mock model."""

import json
from functools import cache

from gateway_middleware import GatewayMiddleware
from tests.support.asgi_client import AsgiRequest
from tests.support.clock import Clock, wait_until
from tests.support.formats import CHAT_PATH, make_chat_request, make_completion, make_prompt
from tests.support.model import MockModel

PRINCIPALS = ("alice", "bob", "carol", "dave", "erin")


def make_auth_headers(principal):
    return {"authorization": f"Bearer {principal}-key"} if principal else {}


def make_chat_config(limits=None, *, groups=None, endpoints=None, top_level=None, **service):
    """Return a config with an API key for each of `PRINCIPALS` and for the service principal `etl`.

    `groups` maps principals to their groups. `top_level` holds top-level keys, and `service` holds
    the keys of the `chat` service.
    """
    keys = {
        name: {"key": f"{name}-key", "groups": (groups or {}).get(name, [])} for name in (*PRINCIPALS, "etl")
    }
    keys["etl"]["kind"] = "service_principal"
    services = {"chat": {"limits": limits or {}, **service}}
    return {"keys": keys, "services": services, "endpoints": endpoints or {}, **(top_level or {})}


class GatewayHarness:
    """`app` is the middleware, `model` is the app that it wraps, and `clock` is its time source."""

    def __init__(self, config, *, model=None, clock=None, identify=None):
        self.model = model or MockModel(make_completion())
        self.clock = clock or Clock()
        self.app = GatewayMiddleware(self.model, config, clock=self.clock, identify=identify)

    def request(self, path, body=b"", *, principal="alice", headers=None, **options):
        """Return an `AsgiRequest` with the API key of `principal`, or unauthenticated if that is None."""
        return AsgiRequest(
            self.app, path, body, headers={**make_auth_headers(principal), **(headers or {})}, **options
        )

    def chat(self, principal="alice", prompt="Hello", **fields):
        return self.request(CHAT_PATH, make_chat_request(prompt, **fields), principal=principal)

    async def consume_tokens(self, tokens, principal="alice"):
        """Send one request with a minimal hold, whose response reports a usage of `tokens`."""
        self.model.enqueue_responses(make_completion(2, tokens - 2))
        response = await self.chat(principal, max_tokens=1)
        assert response.status == 200, response
        return response

    async def start_request(self, request, model=None):
        """Start `request`, and return it once `model` has received it or it has completed."""
        model = model or self.model
        initial_count = model.request_count
        request.start()
        await wait_until(lambda: model.request_count > initial_count or request.task.done())
        return request

    async def count_admitted(self, attempts, principal="alice", **fields):
        """Send `attempts` sequential requests and return how many get 200. The others must get 429."""
        statuses = [(await self.chat(principal, **fields)).status for _ in range(attempts)]
        assert set(statuses) <= {200, 429}, statuses
        return statuses.count(200)

    async def get_used_tokens(self, principal="alice", *, model="llama-4"):
        """Return the tokens counted against the only token limit of `principal`, holds and debt included.

        The value comes from the denial of an oversized prompt, which consumes no quota. The limit must be
        at most 100,000 tokens.
        """
        response = await self.request(CHAT_PATH, _make_oversized_body(model), principal=principal)
        assert response.error["code"] == "request_too_large", response
        return response.error["used"]


@cache
def _make_oversized_body(model):
    return json.dumps(make_chat_request(make_prompt(400_000), model=model)).encode()
