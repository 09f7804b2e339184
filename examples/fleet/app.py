"""The app of each replica: a simulated model behind the gateway."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from gateway_middleware import GatewayMiddleware


async def complete_chat(request):
    message = {"role": "assistant", "content": "This response is simulated."}
    usage = {"prompt_tokens": 12, "completion_tokens": 6}
    return JSONResponse({"choices": [{"index": 0, "message": message}], "usage": usage})


app = Starlette(routes=[Route("/v1/chat/completions", complete_chat, methods=["POST"])])
app.add_middleware(GatewayMiddleware, config=Path(__file__).with_name("gateway.toml"))
