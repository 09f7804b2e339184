"""Shared test support. It uses only the gateway's public names.

- `asgi_client`: an in-process ASGI client that can disconnect.
- `clock`: a manually advanced clock, and `wait_until`.
- `databases`, `redis`: SQLite, PostgreSQL and Redis instances.
- `formats`: builders of requests, responses and server-sent events.
- `gateway`: the middleware around a mock model, with an API key for each test principal.
- `live_gateway`: a gateway with the management API, served over HTTP.
- `managed_gateway`: a gateway with a ledger and the management API.
- `model`: a mock model that plays scripted responses and records requests.
- `processes`: servers in subprocesses, and concurrent load on them.
- `programs`: lookup of external executables.
- `server`: runs an ASGI app under uvicorn on loopback.
- `traffic`: a managed gateway with a priced fallback, for usage and metrics tests.
"""
