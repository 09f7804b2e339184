"""A minimal aiohttp proxy, as a baseline: no API keys, limits, timeouts or logging.

python -m benchmarks.proxies.bare PORT UPSTREAM_URL
"""

import sys

import aiohttp
import uvloop
from aiohttp import web
from yarl import URL

CHAT_PATH = "/v1/chat/completions"


async def make_app(upstream_url):
    url = URL(upstream_url + CHAT_PATH)
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())

    async def forward_request(request):
        headers = {"content-type": "application/json"}
        async with session.post(url, data=await request.read(), headers=headers) as response:
            return web.Response(status=response.status, body=await response.read(), headers=headers)

    app = web.Application()
    app.router.add_post(CHAT_PATH, forward_request)
    return app


if __name__ == "__main__":
    web.run_app(
        make_app(sys.argv[2]),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        backlog=2048,
        access_log=None,
        loop=uvloop.new_event_loop(),
    )
