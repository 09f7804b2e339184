"""The config, requests and storage readers that the tests share with `generate.py`.

Version 0.1.0 runs this module too, so it uses only names that are public in that version. A change to the
config or to a request needs regenerated fixtures.
"""

import asyncio
import json
import re
import sqlite3
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from urllib.parse import urlencode

import lmdb
import msgspec

from tests.support.clock import Clock
from tests.support.formats import CHAT_PATH, make_chat_request, make_completion, make_json_response
from tests.support.managed_gateway import ManagedGateway, parse_utc
from tests.support.model import MockModel

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
TRAFFIC_TIME = parse_utc("2027-03-15T09:00:00")
UPGRADE_TIME = TRAFFIC_TIME + 10

GROUPS = {
    "alice": ["research"],
    "bob": ["research", "night"],
    "carol": ["sales"],
    "dave": [],
    "erin": ["platform"],
    "etl": [],
}
MODEL = {"tokens_per_unit": 100, "output_weight": 4, "unit_price": {"1": 60, "3": 51}, "max_units": 500}
PRICE = {"input": "1.00", "cached": "0.25", "output": "4.00"}
CHAT_LIMITS = {
    "service": {"qpm": 1000, "tokens": "1000000/day"},
    "default_user": {"qpm": 3},
    "users": {"alice": {"tpm": 5000, "requests": "17/hour"}, "dave": {"qpm": 1, "shadow": True}},
    "service_principals": {"etl": {"tpm": 100}},
    "groups": {"research": {"qpm": 2, "tpm": 1000}, "night": {"qpm": 3, "tpm": 2000}},
    "per_member": {"sales": {"qpm": 2}},
}
CONFIG = {
    "admins": ["group:platform"],
    "keys": {
        name: {
            "key": f"{name}-key",
            "groups": groups,
            "kind": "service_principal" if name == "etl" else "user",
        }
        for name, groups in GROUPS.items()
    },
    "workspaces": {
        "research": {"members": ["group:research"], "budget": "5/month"},
        "sales": {"members": ["group:sales"]},
    },
    "models": {"llama-4": MODEL, "mistral": MODEL},
    "endpoints": {
        "shared": {"model": "fallback", "price": PRICE},
        "small": {"capacity": "reserved", "qpm": 2, "tpm": 10_000},
        "metered": {"model": "fallback", "price": PRICE, "budget": "0.0001/day"},
        "retired": {"capacity": "reserved", "expires_at": "2027-01-01T00:00:00Z"},
        "serial": {"qpm": 1},
    },
    "services": {
        "chat": {"models": ["llama-4"], "route": ["reserved:llama-4", "shared"], "limits": CHAT_LIMITS},
        "scout": {"models": ["scout"], "route": ["small", "metered"], "critical": ["alice"]},
        "legacy": {"models": ["legacy"], "route": ["retired", "shared"]},
        "queued": {"models": ["queued"], "route": ["serial"], "max_wait": 5},
        "library": {"kind": "mcp", "limits": {"tools": {"search": {"qpm": 1}}}},
    },
}

QUOTA_PATHS = [
    *(f"/services/chat/quota?principal={name}" for name in GROUPS),
    "/services/library/quota?principal=alice",
    "/services/ask/quota?principal=bob",
]
_PERIOD = "start=2027-03-15T09:00:00Z&end=2027-03-15T09:02:00Z"
LEDGER_PATHS = ["/reservations", "/services", "/audit"]
STATE_PATHS = [
    *QUOTA_PATHS,
    "/endpoints",
    *(f"/services/{name}/metrics?{_PERIOD}" for name in ("chat", "scout", "ask")),
    "/services/queued/metrics?start=2027-03-15T08:59:00Z&end=2027-03-15T09:01:00Z",
    *(f"/endpoints/{name}/metrics?{_PERIOD}" for name in ("research-llama", "small", "shared")),
    *(f"/endpoints/{name}/load?{_PERIOD}" for name in ("research-llama", "small", "reserved:llama-4")),
    *(f"/services/chat/metrics?{_PERIOD}&step={step}" for step in ("hour", "day")),
    "/services/chat/callers",
    "/services/ask/callers",
    "/services/chat/shadow-hits",
    "/usage?by=principal&by=service&by=endpoint",
    "/usage?by=principal&by=day",
    "/usage.csv?by=workspace&by=day",
    "/statements",
    "/statements.csv",
]

PROSE_FIELDS = {"message", "reason"}
DURATION_FIELDS = {"latency", "time_to_first_token", "wait"}


def _make_model_response(request):
    """Respond as the request's `primary_status`, `output_tokens` and `response_id` fields specify."""
    body = request.json
    if "primary_status" in body and body["model"] != "fallback":
        return make_json_response({}, body["primary_status"])
    if "response_id" in body:
        usage = {"input_tokens": 4, "output_tokens": 8}
        return make_json_response({"id": body["response_id"], "object": "response", "usage": usage})
    return make_completion(4, body.get("output_tokens", 8), cached=2)


@asynccontextmanager
async def run_lifespan(app):
    """Send `app` the ASGI lifespan's startup event on entry, and its shutdown event on exit."""
    received, sent = asyncio.Queue(), asyncio.Queue()
    lifespan = asyncio.create_task(app({"type": "lifespan"}, received.get, sent.put))

    async def send_event(name):
        received.put_nowait({"type": f"lifespan.{name}"})
        assert await asyncio.wait_for(sent.get(), 30) == {"type": f"lifespan.{name}.complete"}

    await send_event("startup")
    try:
        yield
    finally:
        await send_event("shutdown")
        await lifespan


@asynccontextmanager
async def run_gateway(storage):
    """Yield a running gateway with the `[storage]` table `storage`, whose clock is at `UPGRADE_TIME`."""
    config = {**CONFIG, "storage": storage}
    gateway = ManagedGateway(config, model=MockModel(_make_model_response), clock=Clock(UPGRADE_TIME))
    async with run_lifespan(gateway.app):
        yield gateway


def remove_fields(value, names):
    if isinstance(value, dict):
        return {key: remove_fields(item, names) for key, item in value.items() if key not in names}
    return [remove_fields(item, names) for item in value] if isinstance(value, list) else value


def summarize_response(response, *, include_body=True):
    """Return the status, the contractual headers and the body of `response`, without prose."""
    prefixes = ("x-gateway-", "x-ratelimit-", "x-should-retry", "retry-after", "location", "etag")
    summary = {"status": response.status}
    summary |= {name: value for name, value in response.headers.items() if name.startswith(prefixes)}
    if include_body and "json" in response.headers.get("content-type", ""):
        summary["body"] = remove_fields(response.json, PROSE_FIELDS)
    elif include_body:
        summary["body"] = response.body.decode().splitlines()
    return summary


async def send_write(gateway, request):
    """Send a recorded API request, or a console form if it has `form`, and summarize the response."""
    if "form" in request:
        headers = {"cookie": request["cookie"], "sec-fetch-site": "same-origin"}
        body = urlencode(request["form"]).encode()
        response = gateway.request(f"/gateway{request['path']}", body, principal=None, headers=headers)
    else:
        body = b"" if request["body"] is None else request["body"]
        response = gateway.request_api(request["method"], request["path"], body, headers=request["headers"])
    return summarize_response(await response)


async def send_traffic(gateway):
    """Send requests that use every kind of counter and metric, and return their summaries by label."""
    summaries = {}

    async def send(label, principal, body, *, path=CHAT_PATH, count=1, capacity=None):
        headers = {"x-gateway-capacity": capacity} if capacity else {}
        for index in range(count):
            response = await gateway.request(path, body, principal=principal, headers=headers)
            summaries[f"{label} {index}"] = summarize_response(response, include_body=response.status >= 400)
            # Redis settles in the background, at the clock's time when it is sent. A read waits for that.
            await gateway.request_json("GET", "/services/chat/quota")
            gateway.clock.advance(0.125)  # exact in binary, and spreads a window over several slots

    def chat(model="llama-4", **fields):
        return make_chat_request(model=model, max_tokens=8, **fields)

    # `resp_1` is created on the fallback, so only stored affinity can route its successor there.
    successor = {"model": "llama-4", "input": "Hi", "previous_response_id": "resp_1", "max_output_tokens": 8}
    await send("affinity", "alice", successor, path="/v1/responses")
    origin = {"model": "llama-4", "input": "Hi", "response_id": "resp_1", "primary_status": 429}
    await send("upstream 429", "alice", origin, path="/v1/responses")
    await send("upstream error", "alice", chat(primary_status=500))
    await send("shared capacity", "alice", chat(), capacity="shared")
    await send("unhandled error", "alice", chat(primary_status=500), capacity="reserved")
    await send("user", "alice", chat())
    await send("group", "bob", chat(), count=4)
    await send("per member", "carol", chat(), count=3)
    await send("default user and shadow", "dave", chat(), count=4)
    await send("debt", "etl", chat(output_tokens=250), count=2)
    await send("too large", "etl", chat(prompt="the " * 1000))
    await send("endpoint and budget", "alice", chat("scout"), count=6)
    await send("endpoint full", "alice", chat("scout"), capacity="reserved")
    await send("expired", "bob", chat("legacy"))
    await send("expired without fallback", "bob", chat("legacy"), capacity="reserved")
    await send("service", "bob", {}, path="/ask", count=3)
    await send("permission", "dave", {}, path="/ask")
    tool_call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search"}}
    await send("tool", "alice", tool_call, path="/mcp", count=2)
    return summaries


async def send_invalid_requests(gateway):
    """Send one request for each error code that needs no outage, and return their summaries by code."""
    expired, renewed = [
        item["id"] for item in await gateway.list_items("/reservations?model=llama-4&limit=2")
    ]
    api, request = gateway.request_api, gateway.request
    order = {"units": 50, "term_months": 1}

    def buy(**fields):
        return api("POST", "/endpoints/lab/reservations", {**order, **fields})

    def create_endpoint(**fields):
        return api("POST", "/endpoints", {"name": "new", "model": "llama-4", **order, **fields})

    requests = {
        "unauthenticated": gateway.chat(principal=None),
        "invalid_json": request(CHAT_PATH, b"{"),
        "missing_model": request(CHAT_PATH, {}),
        "model_not_found": gateway.chat(model="unknown"),
        "name_too_long": gateway.chat(model="x" * 5000),
        "unsupported_encoding": request(CHAT_PATH, b"{}", headers={"content-encoding": "br"}),
        "invalid_message": request("/mcp", [1]),
        "permission_denied": api("DELETE", "/services/ask", principal="bob"),
        "not_found": api("GET", "/endpoints/old"),
        "method_not_allowed": api("DELETE", "/audit"),
        "body_too_large": api("POST", "/services", b" " * 300_000),
        "sold_out": buy(units=500),
        "price_changed": buy(unit_price="1"),
        "invalid_units": buy(units=51),
        "unknown_term": buy(term_months=2),
        "start_in_past": buy(starts_at="2027-01-01T00:00:00Z"),
        "invalid_value": buy(unknown_key=1),
        "name_taken": create_endpoint(name="lab"),
        "endpoint_exists": create_endpoint(workspace="research"),
        "unknown_model": create_endpoint(model="unknown"),
        "unknown_workspace": create_endpoint(workspace="unknown"),
        "endpoint_in_use": api("DELETE", "/endpoints/lab"),
        "capacity_type_fixed": api("PATCH", "/endpoints/lab", {}),
        "reservation_final": api("DELETE", f"/reservations/{renewed}"),
        "already_renewed": api("POST", f"/reservations/{renewed}/renew"),
        "too_late_to_renew": api("POST", f"/reservations/{expired}/renew"),
        "owned_by_file": api("DELETE", "/services/chat"),
        "too_many_limits": api("PUT", "/services/ask/limits/groups/sales", {"qpm": 1}),
        "version_mismatch": api("DELETE", "/services/ask", headers={"if-match": '"0"'}),
        "idempotency_key_reused": api("DELETE", "/services/ask", headers={"idempotency-key": "buy"}),
    }
    return {code: summarize_response(await pending) for code, pending in requests.items()}


async def read_paths(gateway, paths):
    return {path: summarize_response(await gateway.request_api("GET", path)) for path in paths}


async def read_prometheus(gateway):
    """Return each family's type and each sample, without zero counters or most histograms' buckets."""
    response = await gateway.request("/gateway/metrics", method="GET", principal="erin")
    lines = [
        line
        for line in response.body.decode().splitlines()
        if not line.startswith("# HELP")
        and ("_bucket{" not in line or 'wait_seconds_bucket{service="queued"' in line)
    ]
    samples = (line.rsplit(" ", 1) for line in lines)
    return {name: value for name, value in samples if value not in ("0", "0.0") or "_total{" not in name}


async def observe_upgrade(gateway):
    """Return, by phase, the responses of a gateway that was started on the fixtures at `UPGRADE_TIME`."""
    phases = {
        "restored": await read_paths(gateway, LEDGER_PATHS + STATE_PATHS),
        "restored prometheus": await read_prometheus(gateway),
        "traffic on spent limits": await send_traffic(gateway),
    }
    gateway.clock.now = TRAFFIC_TIME + 62  # some of the stored slots have expired, and debt is being repaid
    phases["partly expired"] = await read_paths(gateway, QUOTA_PATHS)
    gateway.clock.now = TRAFFIC_TIME + 80
    phases["traffic in the next window"] = await send_traffic(gateway)
    # Durations of new requests are wall-clock time, so they differ between runs.
    paths = [path for path in STATE_PATHS if "/metrics" not in path or "/chat/" in path]
    phases["updated"] = remove_fields(await read_paths(gateway, paths), DURATION_FIELDS)
    samples = await read_prometheus(gateway)
    phases["updated prometheus"] = {name: value for name, value in samples.items() if "_total{" in name}
    return phases


def load_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text())


def restore_sqlite(dump_name, path):
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((FIXTURE_DIRECTORY / dump_name).read_text())


def restore_databases(directory):
    restore_sqlite("ledger.sql", directory / "ledger.db")
    restore_sqlite("ledger-history.sql", directory / "ledger-history.db")


def restore_saved_counters(directory):
    (directory / "counters").mkdir()
    (directory / "counters/saved.msgpack").write_bytes((FIXTURE_DIRECTORY / "saved.msgpack").read_bytes())


def get_live_counters_path(directory):
    """Return the path that version 0.1.0 gives its LMDB file during this boot of the machine."""
    boot_id = "0"
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return directory / "counters" / "live-{}-{}.{}.mdb".format(boot_id, *lmdb.version())


def read_saved_counters(directory):
    return msgspec.msgpack.decode((directory / "saved.msgpack").read_bytes())["entries"]


def restore_redis(server, directory):
    """Load the fixture's keys into `server`, and return a `[storage]` table with a ledger in `directory`."""
    server.client.mset({key: bytes.fromhex(value) for key, value in load_fixture("redis.json").items()})
    return make_redis_storage(server, directory)


def make_redis_storage(server, directory):
    return {"counters": server.url, "timeout": 10, "ledger": f"sqlite:///{directory}/ledger.db"}


def list_counter_keys(keys):
    """Return the window and affinity keys among the byte strings `keys`, as sorted text."""
    names = (key.decode("ascii", "backslashreplace") for key in keys)
    return sorted(name for name in names if re.match(r"(\{gateway\}:)?(\d|pin:)", name))


def list_metric_keys(directory):
    """Return the names of the stored counts of each series."""
    query = "SELECT series, key FROM gateway_metrics, json_each(counts) GROUP BY 1, 2 ORDER BY 1, 2"
    keys = {}
    with closing(sqlite3.connect(directory / "ledger-history.db")) as connection:
        for series, key in connection.execute(query):
            keys.setdefault(series, []).append(key)
    return keys
