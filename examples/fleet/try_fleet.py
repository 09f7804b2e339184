"""Show that two replicas share one limit and one ledger. Usage: python try_fleet.py URL URL"""

import os
import sys
import time
from collections import Counter

from gateway_client import GatewayClient, RateLimitError, RetryPolicy


def exercise_replicas(urls, api_key):
    first_client, second_client = (
        GatewayClient(url, api_key=api_key, retry=RetryPolicy(deadline=5)) for url in urls
    )
    with first_client, second_client:
        if not any(endpoint.name == "llama" for endpoint in first_client.endpoints.list()):
            first_client.endpoints.create("llama", model="llama-4", units=50, term_months=1)
            print("Reserved 50 units through the first replica.")
            time.sleep(2)  # the maximum delay before another replica loads a purchase
        print("Sending each replica 15 requests, under one limit of 20 per minute.")
        outcomes = Counter()
        for client in (first_client, second_client) * 15:
            try:
                response = client.chat("llama-4", [{"role": "user", "content": "Hello"}])
                outcomes[f"served by {response.endpoint}"] += 1
            except RateLimitError:
                outcomes["denied"] += 1
    for outcome, count in outcomes.items():
        print(f"{count} {outcome}")


if __name__ == "__main__":
    exercise_replicas(sys.argv[1:], os.environ["ADMIN_KEY"])
