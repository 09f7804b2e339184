"""The middlewares that the gateway is compared with, each configured with limits that are never reached."""

import json

from limits import parse
from limits.storage import storage_from_string
from limits.strategies import STRATEGIES

from benchmarks.timing import complete_chat, make_app

HIGH_LIMIT = 10**12


class HandWrittenMiddleware:
    """A minimal token limiter on `limits`: six limiter calls per request, and `json.loads` on both bodies."""

    def __init__(self, app, api_keys, strategy="sliding-window-counter", storage_url="memory://"):
        self.app = app
        self.users = {f"Bearer {key}".encode(): name for name, key in api_keys.items()}
        self.limiter = STRATEGIES[strategy](storage_from_string(storage_url))
        self.qpm, self.tpm = parse(f"{HIGH_LIMIT}/minute"), parse(f"{HIGH_LIMIT + 1}/minute")

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        user = self.users[dict(scope["headers"])[b"authorization"]]
        request_message = await receive()
        json.loads(request_message["body"])
        limiter = self.limiter
        if not (
            limiter.test(self.tpm, "service")
            and limiter.test(self.tpm, user)
            and limiter.hit(self.qpm, "service")
            and limiter.hit(self.qpm, user)
        ):
            await send({"type": "http.response.start", "status": 429, "headers": []})
            return await send({"type": "http.response.body", "body": b""})

        async def replay_request():
            return request_message

        async def meter_response(message):
            if message["type"] == "http.response.body":
                tokens = json.loads(message["body"])["usage"]["total_tokens"]
                limiter.hit(self.tpm, "service", cost=tokens)
                limiter.hit(self.tpm, user, cost=tokens)
            await send(message)

        return await self.app(scope, replay_request, meter_response)


def make_slowapi_app():
    """Return an app with three request limits and their headers. slowapi cannot count tokens."""
    from slowapi import Limiter

    limiter = Limiter(key_func=lambda request: request.headers["authorization"], headers_enabled=True)
    rates = f"{HIGH_LIMIT}/second; {HIGH_LIMIT}/minute; {HIGH_LIMIT}/hour"
    app = make_app(limiter.limit(rates)(complete_chat))
    app.state.limiter = limiter
    return app


def make_asgi_ratelimit_app():
    """Return an app with the fastest peer, which counts requests in a fixed window and sends no headers."""
    from ratelimit import RateLimitMiddleware, Rule
    from ratelimit.backends.simple import MemoryBackend

    async def identify_user(scope):
        return dict(scope["headers"])[b"authorization"].decode(), "default"

    rules = {"^/v1": [Rule(minute=HIGH_LIMIT)]}
    return RateLimitMiddleware(make_app(), identify_user, MemoryBackend(), rules)
