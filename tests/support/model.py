"""A mock model: an ASGI app that plays scripted responses and records requests."""

import asyncio
import gzip
import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from starlette.datastructures import Headers


@dataclass
class ScriptedResponse:
    """One response of a `MockModel`.

    `parts` are played in order: bytes are sent, an `asyncio.Event` is awaited, an exception is raised
    and a function is called. The headers are sent with the first bytes, so `b""` sends only the headers.
    """

    parts: Iterable = ()
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})
    detects_disconnect: bool = True
    """Whether a client disconnect interrupts an awaited event. The app then sends no final body chunk."""

    @property
    def body(self):
        return b"".join(part for part in self.parts if isinstance(part, bytes))

    def with_prefix(self, *parts):
        """Return a copy that plays `parts` first."""
        return replace(self, parts=[*parts, *self.parts])

    def split_at(self, *offsets):
        """Return a copy whose body is split into chunks at the byte `offsets`."""
        body = self.body
        return replace(
            self, parts=[body[start:end] for start, end in zip((0, *offsets), (*offsets, None), strict=True)]
        )

    def with_headers(self, headers):
        return replace(self, headers={**self.headers, **headers})

    def with_gzip(self):
        return replace(self, parts=[gzip.compress(self.body)]).with_headers({"content-encoding": "gzip"})


@dataclass
class ReceivedRequest:
    """A request as the `MockModel` received it."""

    scope: dict
    body: bytes
    disconnected: bool = False

    @property
    def path(self):
        return self.scope["path"]

    @property
    def query(self):
        return self.scope["query_string"].decode()

    @property
    def headers(self):
        return Headers(scope=self.scope)

    @property
    def json(self):
        return json.loads(self.body)


class MockModel:
    """An ASGI app that plays the responses from `enqueue_responses` in order, and then `default`.

    A response is a `ScriptedResponse`, or a function that takes a `ReceivedRequest` and returns one.
    """

    def __init__(self, default, *, record_requests=True):
        self.default = default
        self.requests = []
        self.request_count = 0
        self.url = None
        """The base URL, if the model runs under a server."""
        self._record_requests = record_requests
        self._responses = deque()

    def enqueue_responses(self, *responses):
        self._responses.extend(responses)

    @property
    def last_request(self):
        return self.requests[-1]

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
            return
        body, more_body = b"", True
        while more_body:
            message = await receive()
            body, more_body = body + message.get("body", b""), message.get("more_body")
        request = ReceivedRequest(scope, body)
        self.request_count += 1
        if self._record_requests:
            self.requests.append(request)
        response = self._responses.popleft() if self._responses else self.default
        await _play_response(response(request) if callable(response) else response, request, receive, send)


async def _play_response(response, request, receive, send):
    headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
    start_message = {"type": "http.response.start", "status": response.status, "headers": headers}
    for part in response.parts:
        if isinstance(part, bytes):
            if start_message:
                await send(start_message)
                start_message = None
            await send({"type": "http.response.body", "body": part, "more_body": True})
        elif isinstance(part, BaseException):
            raise part
        elif not isinstance(part, asyncio.Event):
            part()
        elif not response.detects_disconnect:
            await part.wait()
        elif await _disconnects_before(part, receive):
            request.disconnected = True
            return
    if start_message:
        await send(start_message)
    await send({"type": "http.response.body", "body": b""})


async def _disconnects_before(event, receive):
    receive_task, event_task = asyncio.ensure_future(receive()), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([receive_task, event_task], return_when=asyncio.FIRST_COMPLETED)
        return receive_task.done() and receive_task.result()["type"] == "http.disconnect"
    finally:
        receive_task.cancel()
        event_task.cancel()
