"""An agent on the openai and mcp packages, whose model and tools are both rate-limited.

Run it with `python examples/tool_agent.py`. The agent has no code for 429s: one transport retries them.
"""

import asyncio
import json
import logging
import secrets
import sys

import httpx2
import offline
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import MCPServer
from openai import APIError, AsyncOpenAI

from gateway_client.httpx2 import AsyncRetryTransport
from gateway_middleware import GatewayMiddleware

API_KEY = secrets.token_urlsafe()
QUESTION = "How many of each are in stock: 'bolts', 'nuts', 'washers', 'screws', 'rivets' and 'pins'?"
STOCK = {"bolts": 120, "nuts": 75, "washers": 0, "screws": 310, "rivets": 42, "pins": 8}
MAX_TURNS = 10

# The windows are a few seconds, to keep the run short. A typical limit is `qpm = 60`.
CONFIG = {
    "keys": {"agent": {"key": API_KEY}},
    "services": {
        "chat": {"route": ["provider"], "limits": {"default_user": {"requests": "1 per 3 seconds"}}},
        "warehouse": {"kind": "mcp", "limits": {"tools": {"count_stock": {"requests": "2/second"}}}},
    },
    "endpoints": {"provider": offline.ENDPOINT},
}

warehouse = MCPServer("warehouse", log_level="WARNING")


@warehouse.tool()
def count_stock(part: str) -> str:
    """Return the quantity of `part` in stock."""
    return f"{STOCK[part]} {part}" if part in STOCK else f"Unknown part. The parts are: {', '.join(STOCK)}."


async def run_agent(model: AsyncOpenAI, mcp_client: Client, question: str) -> str:
    """Run the tool calls of `model` until it answers `question`."""

    async def run_tool_call(tool_call) -> dict:
        name, arguments = tool_call.function.name, tool_call.function.arguments
        result = await mcp_client.call_tool(name, json.loads(arguments))
        text = "\n".join(part.text for part in result.content if part.type == "text")
        print(f"{name}({arguments}) -> {text}")
        return {"role": "tool", "tool_call_id": tool_call.id, "content": text}

    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        for tool in (await mcp_client.list_tools()).tools
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        completion = await model.chat.completions.create(model="llama-4", messages=messages, tools=tools)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages += [message, *await asyncio.gather(*map(run_tool_call, message.tool_calls))]
    raise RuntimeError(f"The model gave no answer within {MAX_TURNS} turns.")


async def main(url: str) -> str | None:
    headers = {"authorization": f"Bearer {API_KEY}"}
    async with (
        httpx2.AsyncClient(transport=AsyncRetryTransport(), headers=headers, timeout=600) as http_client,
        Client(streamable_http_client(f"{url}/mcp", http_client=http_client)) as mcp_client,
    ):
        # The SDK's retries are disabled, because they would multiply the transport's.
        model = AsyncOpenAI(base_url=f"{url}/v1", api_key=API_KEY, http_client=http_client, max_retries=0)
        print(f"Question: {QUESTION}")
        try:
            print(f"Answer: {await run_agent(model, mcp_client, QUESTION)}")
        except APIError as error:
            return f"The model failed: {error.message}"
    return None


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="  %(message)s", force=True)
    logging.getLogger("gateway_client").setLevel(logging.INFO)  # logs each 429 that is retried
    with (
        offline.use_provider(),
        offline.run_server(GatewayMiddleware(warehouse.streamable_http_app(), CONFIG)) as url,
    ):
        sys.exit(asyncio.run(main(url)))
