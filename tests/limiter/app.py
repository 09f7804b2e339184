"""The app that `ServerProcess` serves. `GATEWAY_CONFIG` names its config file."""

import asyncio
import os

from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route

from gateway_middleware import GatewayMiddleware


async def create_completion(request):
    await asyncio.sleep(float(request.query_params.get("delay", 0)))
    return JSONResponse({"usage": {"prompt_tokens": 3, "completion_tokens": 4}, "pid": os.getpid()})


async def get_pid(request):
    return PlainTextResponse(str(os.getpid()))


routes = [Route("/v1/chat/completions", create_completion, methods=["POST"]), Route("/pid", get_pid)]
app = GatewayMiddleware(Starlette(routes=routes))
