"""A mock model server.

    python -m benchmarks.proxies.upstream PORT

It responds immediately, unless the prompt starts with "Write N tokens". `GET /` returns the request count.
"""

import asyncio
import json
import re
import sys

import uvloop
from aiohttp import web

from benchmarks.timing import RESPONSE_BODIES

FIRST_TOKEN_SECONDS, SECONDS_PER_TOKEN, CHARACTERS_PER_TOKEN = 1.0, 0.01, 4
PROMPT_PATTERN = re.compile(rb'"(Write (\d+) tokens[^"]*)"')


async def generate_response(prompt, output_tokens):
    """Return a response body with `output_tokens`, after the simulated generation time."""
    await asyncio.sleep(FIRST_TOKEN_SECONDS + output_tokens * SECONDS_PER_TOKEN)
    response, input_tokens = json.loads(next(RESPONSE_BODIES)), len(prompt) // CHARACTERS_PER_TOKEN
    response["choices"][0]["message"]["content"] = " the" * output_tokens
    response["usage"] = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    return json.dumps(response).encode()


async def main(port):
    request_count = 0

    async def handle_request(request):
        nonlocal request_count
        if request.method == "GET":
            return web.json_response(request_count)
        match = PROMPT_PATTERN.search(await request.read())
        request_count += 1
        body = await generate_response(match[1], int(match[2])) if match else next(RESPONSE_BODIES)
        return web.Response(body=body, content_type="application/json")

    server = web.Server(handle_request, access_log=None)
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, backlog=2048)
    await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
