"""Support code that lets the examples run offline: a simulated model, and servers on loopback.

Nothing here belongs in your own program, where the gateway and the provider are already running.
"""

import json
import os
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp

ENDPOINT = {"url": "${PROVIDER_URL}", "api_key": "${PROVIDER_KEY}", "model": "${PROVIDER_MODEL}"}
"""The provider, as an endpoint of a config. Its `model` replaces the name that clients request."""

TOOL_CALLS_PER_TURN = 3


@contextmanager
def run_server(app: ASGIApp) -> Iterator[str]:
    """Run `app` under uvicorn on a free loopback port, and yield its URL."""
    # The provider may be behind a proxy, which could not reach the servers on this machine.
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.environ["no_proxy"] = no_proxy if no_proxy == "*" else f"127.0.0.1,{no_proxy}".rstrip(",")
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            if not server.started:
                sys.exit("The server failed to start. Its log is above.")
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def use_provider() -> Iterator[None]:
    """Point PROVIDER_URL, PROVIDER_KEY and PROVIDER_MODEL at a simulated model, unless the user set them."""
    url, key = os.environ.get("PROVIDER_URL"), os.environ.get("PROVIDER_KEY")
    if url and key:
        model = os.environ.setdefault("PROVIDER_MODEL", "gpt-4o-mini")
        print(f"The model is {model} at PROVIDER_URL, so these requests may be billed.")
        yield
    elif url or key:
        sys.exit("Set both PROVIDER_URL and PROVIDER_KEY for a real provider, or neither to run offline.")
    else:
        print("The model is simulated; the gateway is real. Set PROVIDER_URL and PROVIDER_KEY to use yours.")
        app = Starlette(routes=[Route("/v1/chat/completions", complete_chat, methods=["POST"])])
        with run_server(app) as url:
            os.environ.update(PROVIDER_URL=f"{url}/v1", PROVIDER_KEY="unused", PROVIDER_MODEL="simulated")
            yield


async def complete_chat(request: Request) -> JSONResponse:
    """Simulate a model that counts four characters as a token."""
    body = await request.json()
    message = {"role": "assistant", **generate_message(body["messages"], body.get("tools"))}
    input_tokens, output_tokens = len(json.dumps(body["messages"])) // 4, len(json.dumps(message)) // 4
    choice = {"index": 0, "message": message, "finish_reason": "stop" if message["content"] else "tool_calls"}
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    return JSONResponse({"model": body["model"], "choices": [choice], "usage": usage})


def generate_message(messages: list[Any], tools: list[Any] | None) -> dict[str, Any]:
    """Call the first of `tools` on each 'quoted' word of the prompt, and then return the results."""
    if not tools:
        return {"content": "A simulated answer."}
    results = [message["content"] for message in messages if message["role"] == "tool"]
    words = re.findall(r"'(\w+)'", messages[0]["content"])[len(results) :][:TOOL_CALLS_PER_TURN]
    if not words:
        return {"content": "; ".join(results)}
    name, parameter = tools[0]["function"]["name"], tools[0]["function"]["parameters"]["required"][0]
    functions = [{"name": name, "arguments": json.dumps({parameter: word})} for word in words]
    return {
        "content": None,
        "tool_calls": [
            {"id": secrets.token_hex(8), "type": "function", "function": function} for function in functions
        ],
    }
