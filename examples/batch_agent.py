"""500 concurrent tasks, far above the principal's rate limit, with a progress bar.

Run it with `python examples/batch_agent.py`. There is no semaphore, sleep or retry loop: after the first
429 the tasks queue inside the client that they share, which sends them at the rate that the gateway allows.
"""

import asyncio
import secrets
import sys
import time

import offline
from rich.progress import MofNCompleteColumn, Progress

from gateway_client import AsyncGatewayClient, ChatReply, GatewayError
from gateway_middleware import create_app

API_KEY = secrets.token_urlsafe()
TICKETS = [f"Order {number} arrived {number % 9 + 2} days late." for number in range(1, 501)]

# The window is one second, to keep the run short. A typical limit is `qpm = 600`.
LIMIT = "100/second"
CONFIG = {
    "keys": {"batch": {"key": API_KEY, "kind": "service_principal"}},
    "services": {
        "chat": {"route": ["provider"], "limits": {"service_principals": {"batch": {"requests": LIMIT}}}}
    },
    "endpoints": {"provider": offline.ENDPOINT},
}


async def triage_tickets(client: AsyncGatewayClient, tickets: list[str]) -> list[ChatReply | GatewayError]:
    """Return the response or the error for each of `tickets`, in order. An error cancels no other task."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        progress_task = progress.add_task("Tickets", total=len(tickets))

        async def triage_ticket(ticket: str) -> ChatReply | GatewayError:
            try:
                prompt = f"Is this ticket urgent? Answer yes or no.\n{ticket}"
                return await client.chat("llama-4", prompt, max_completion_tokens=16)
            except GatewayError as error:
                return error
            finally:
                progress.advance(progress_task)

        # The first request is sent alone, so that an invalid API key or model fails only once.
        first_result = await triage_ticket(tickets[0])
        if isinstance(first_result, GatewayError):
            return [first_result]
        return [first_result, *await asyncio.gather(*map(triage_ticket, tickets[1:]))]


async def main(url: str) -> list[GatewayError]:
    start = time.monotonic()
    async with AsyncGatewayClient(url, API_KEY) as client:
        results = await triage_tickets(client, TICKETS)
    responses = [result for result in results if isinstance(result, ChatReply)]
    tokens = sum(response.usage.total_tokens for response in responses if response.usage)
    seconds = time.monotonic() - start
    print(
        f"{len(responses)} of {len(results)} succeeded in {seconds:.1f} s at {LIMIT}, for {tokens:,} tokens."
    )
    return [result for result in results if isinstance(result, GatewayError)]


if __name__ == "__main__":
    with offline.use_provider(), offline.run_server(create_app(CONFIG, access_log=False)) as url:
        if errors := asyncio.run(main(url)):
            sys.exit(f"{len(errors)} failed. First error: {errors[0]}")
