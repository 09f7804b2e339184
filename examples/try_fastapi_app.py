"""Serve `fastapi_app.py`, and call it as a browser would: on a free plan, on a paid one, and unauthenticated.

Run it with `python examples/try_fastapi_app.py`.
"""

import sys

import httpx
import offline
from fastapi_app import app


def post_question(browser: httpx.Client, user: str) -> httpx.Response:
    response = browser.post("/ask", json={"text": "Say hello."}, headers={"x-session": f"{user}-token"})
    remaining = [
        f"{dimension} remaining: {response.headers[header]}"
        for dimension in ("requests", "tokens")
        if (header := f"x-ratelimit-remaining-{dimension}") in response.headers
    ]
    if response.is_success:
        print(f"{user}: {response.status_code} {response.json()['answer']} ({', '.join(remaining)})")
    elif response.is_server_error:
        sys.exit(f"The app failed with {response.status_code}. Its log is above.")
    else:
        body = response.json()
        print(f"{user}: {response.status_code} {body['error']['message'] if 'error' in body else body}")
    return response


def main(browser: httpx.Client) -> None:
    for user in ["alice"] * 4 + ["bob"] * 4 + ["anonymous"]:
        response = post_question(browser, user)
        if response.status_code == 429:
            origin = response.headers["access-control-allow-origin"]
            retry_after = response.headers["retry-after"]
            print(f"  A page at {origin} can read this, and retry-after: {retry_after}.")
    print(f"/health is not limited: {browser.get('/health').status_code}")


if __name__ == "__main__":
    with (
        offline.use_provider(),
        offline.run_server(app) as url,
        httpx.Client(base_url=url, headers={"origin": "https://app.example.com"}, timeout=600) as browser,
    ):
        main(browser)
