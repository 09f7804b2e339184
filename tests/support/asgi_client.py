"""An in-process ASGI client that sends unnormalized paths, exposes response chunks and can disconnect."""

import asyncio
import json
from urllib.parse import quote

from starlette.datastructures import Headers


class AsgiRequest:
    """One request to an ASGI app, and the part of its response received so far.

    Await it to run it to completion, or call `start()`, inspect it or `disconnect()`, and await it later.
    `body` is bytes, a JSON value, or an iterator of chunks. `scope` overrides keys of the ASGI scope.
    """

    def __init__(self, app, path, body=b"", *, method="POST", headers=(), query="", keep_body=True, **scope):
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        header_pairs = list(headers.items() if isinstance(headers, dict) else headers)
        if isinstance(body, bytes):
            header_pairs += [("content-type", "application/json"), ("content-length", str(len(body)))]
            body = iter([body])
        self._scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": "http",
            "method": method,
            "path": path,
            "raw_path": quote(path, safe="/:").encode(),
            "root_path": "",
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode("latin-1")) for name, value in header_pairs],
            "client": ("127.0.0.1", 50000),
            "server": ("127.0.0.1", 80),
            **scope,
        }
        self._app = app
        self._request_chunks = body
        self._next_chunk = next(body)
        self._keep_body = keep_body
        self._closed = asyncio.Event()
        self.task = None
        self.read_chunk_count = 0
        """The number of request body chunks that the app has read."""
        self.status = None
        self.headers = Headers()
        self.chunks = []
        self.body_size = 0
        self.complete = False

    def start(self):
        self.task = asyncio.ensure_future(self._run())
        return self

    def disconnect(self):
        self._closed.set()

    def __await__(self):
        return (self.task or self._run()).__await__()

    def __repr__(self):
        return f"<{self.status} {dict(self.headers)} {self.body[:400]!r}>"

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """The `error` object of the gateway's error envelope."""
        assert self.json["type"] == "error", self
        return self.json["error"]

    @property
    def endpoint(self):
        return self.headers.get("x-gateway-endpoint")

    @property
    def overflow(self):
        return self.headers.get("x-gateway-overflow")

    @property
    def retry_after(self):
        """The `retry-after-ms` header, in seconds."""
        return int(self.headers["retry-after-ms"]) / 1000

    def get_remaining(self, dimension):
        return int(self.headers[f"x-ratelimit-remaining-{dimension}"])

    async def _run(self):
        await self._app(self._scope, self._receive, self._send)
        return self

    async def _receive(self):
        if self._next_chunk is None or self._closed.is_set():
            await self._closed.wait()
            return {"type": "http.disconnect"}
        chunk, self._next_chunk = self._next_chunk, next(self._request_chunks, None)
        self.read_chunk_count += 1
        return {"type": "http.request", "body": chunk, "more_body": self._next_chunk is not None}

    async def _send(self, message):
        assert not self.complete, "The app sent a message after the final body chunk."
        if message["type"] == "http.response.start":
            assert self.status is None, "The app sent http.response.start twice."
            self.status = message["status"]
            self.headers = Headers(raw=list(message.get("headers", ())))
        elif not self._closed.is_set():  # uvicorn discards messages after a client disconnect
            assert self.status is not None, "The app sent a body chunk before http.response.start."
            chunk = message.get("body", b"")
            self.body_size += len(chunk)
            if self._keep_body:
                self.chunks.append(chunk)
            if not message.get("more_body"):
                self.complete = True
                self._closed.set()
