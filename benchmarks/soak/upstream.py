"""A mock model server, which is either healthy or cycles through its failure modes."""

import asyncio
import json
import socket
from itertools import cycle

from aiohttp import web

USAGE = {"prompt_tokens": 11, "completion_tokens": 5}
_MODES = "ok", "500", "ok", "down", "429", "ok", "401", "error event", "ok", "connection reset"


class MockUpstream:
    """Responds according to `mode`, after the number of seconds in the request's `latency` field."""

    def __init__(self):
        self.mode, self.open_count = "ok", 0
        # This socket holds the port while the server is down, so that no other process can bind it.
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._socket.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"

    async def start(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle_request, access_log=None, handler_cancellation=True), shutdown_timeout=2
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, *self._socket.getsockname(), reuse_port=True).start()

    async def stop(self):
        for connection in self._runner.server.connections:
            connection.force_close()
        await self._runner.cleanup()

    async def cycle_modes(self, interval):
        """Switch to the next mode every `interval` seconds, until cancelled."""
        for self.mode in cycle(_MODES):
            if self.mode == "down":
                await self.stop()
            await asyncio.sleep(interval)
            if self.mode == "down":
                await self.start()

    async def _handle_request(self, request):
        self.open_count += 1
        try:
            return await self._send_response(request, await request.json())
        except ConnectionError:
            return web.Response()
        finally:
            self.open_count -= 1

    async def _send_response(self, request, body):
        mode = self.mode
        await asyncio.sleep(body["latency"])
        if mode.isdigit():
            # Real providers echo an API key that they reject.
            message = f"Incorrect key: {request.headers['authorization']}" if mode == "401" else "Busy."
            headers = {"retry-after": "1"} if mode == "429" else {}
            return web.json_response({"error": {"message": message}}, status=int(mode), headers=headers)
        if not body["stream"]:
            return web.json_response({"choices": [{"message": {"content": "Hello."}}], "usage": USAGE})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(body["latency"])
        if mode == "error event":
            await response.write_eof(encode_event(error={"type": "overloaded_error", "message": "Busy."}))
            return response
        for _ in range(USAGE["completion_tokens"]):
            await response.write(encode_event(choices=[{"delta": {"content": "word"}}]))
            await asyncio.sleep(0.05)
            if mode == "connection reset":
                request.transport.abort()
        await response.write(encode_event(choices=[], usage=USAGE) + b"data: [DONE]\n\n")
        await asyncio.sleep(0.05)
        await response.write_eof()
        return response


def encode_event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()
