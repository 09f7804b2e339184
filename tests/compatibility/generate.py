"""Writes `fixtures/` by running version 0.1.0. It needs Redis and PostgreSQL.

Install a checkout of that version (commit bdf9fe4) in a virtual environment of its own, with `pip install -e`
and its development dependencies. Then run this from the root of the current tree:

    CHECKOUT/.venv/bin/python -m tests.compatibility.generate

The fixtures are what users have on disk, so never regenerate them with later code to make a test pass.
"""

import asyncio
import json
import re
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import gateway_middleware
from tests.compatibility import scenario, surface
from tests.compatibility.comparison import assert_compatible
from tests.compatibility.scenario import FIXTURE_DIRECTORY, TRAFFIC_TIME, run_gateway
from tests.support.databases import PostgresServer
from tests.support.programs import require_program
from tests.support.redis import RedisServer

CHECKOUT = Path(gateway_middleware.__file__).parents[2]
DAY = 86_400


async def record_writes(gateway):
    """Run every write operation with an idempotency key, and return the requests and their responses."""
    writes = {}

    async def record(label, request):
        response = await scenario.send_write(gateway, request)
        assert response["status"] < 400, (label, response)
        writes[label] = {"request": request, "response": response}
        return response["body"]

    def write(label, method, path, body=None, version=None):
        headers = {"idempotency-key": label} | ({"if-match": f'"{version}"'} if version else {})
        return record(label, {"method": method, "path": path, "body": body, "headers": headers})

    def submit(label, path, **form):
        form |= {"units": 50, "term_months": 1, "unit_price": "60", "once": label}
        return record(label, {"path": path, "cookie": cookie, "form": form})

    async def get_version():
        return (await gateway.request_json("GET", "/services/ask"))["version"]

    order = {"model": "llama-4", "units": 50, "term_months": 1}
    gateway.clock.now = TRAFFIC_TIME - 40 * DAY
    await write(
        "create expiring endpoint", "POST", "/endpoints", {**order, "name": "old", "workspace": "sales"}
    )
    gateway.clock.now = TRAFFIC_TIME - 30
    await write("delete endpoint", "DELETE", "/endpoints/old")
    order |= {"name": "research-llama", "workspace": "research", "unit_price": "60"}
    endpoint = await write("create endpoint", "POST", "/endpoints", order)
    path = "/endpoints/research-llama/reservations"
    purchase = await write("buy", "POST", path, {"units": 100, "term_months": 3})
    order = {"units": 50, "term_months": 1, "starts_at": "2027-08-01T00:00:00Z", "unit_price": "60"}
    scheduled = await write("buy scheduled", "POST", path, order)
    await write("renew", "POST", f"/reservations/{endpoint['reservations'][0]['id']}/renew")
    await write(
        "renew resized", "POST", f"/reservations/{purchase['id']}/renew", {"units": 50, "term_months": 1}
    )

    # The first service named `ask` spends its limit. The second must start without that usage.
    await write("create service", "POST", "/services", {"name": "ask", "paths": ["/ask"]})
    await write("set service limit", "PUT", "/services/ask/limits/service", {"qpm": 1})
    assert (await gateway.request("/ask", {}, principal="carol")).status == 200
    await write("delete service if match", "DELETE", "/services/ask", version=await get_version())
    settings = {
        "name": "ask",
        "paths": ["/ask"],
        "query": ["bob"],
        "manage": ["carol"],
        "route": [{"app": 3, "shared": 0}],
        "fallback_on": [503, "4xx"],
        "hold": "max_tokens",
        "max_limits": 10,
        "max_group_limits": 3,
        "critical": ["bob"],
        "headroom": 0.2,
        "max_wait": 1,
        "max_waiting": 7,
    }
    await write("reuse service name", "POST", "/services", settings)
    await write("update service", "PATCH", "/services/ask", {"query": ["group:research"], "models": None})
    await write("update service if match", "PATCH", "/services/ask", {"max_wait": 2}, await get_version())
    limits = "/services/ask/limits"
    await write("set limit", "PUT", f"{limits}/service", {"qpm": 2, "tpm": 9000})
    limit = {"requests": "1/hour", "tokens": "500/day", "shadow": True}
    await write("set limit if match", "PUT", f"{limits}/users/bob", limit, await get_version())
    await write("set group limit", "PUT", f"{limits}/groups/sales", {"qpm": 5})
    await write("delete limit if match", "DELETE", f"{limits}/groups/sales", version=await get_version())
    await write("forbid group limits", "PATCH", "/services/ask", {"max_group_limits": 0})
    await write("set default limit", "PUT", f"{limits}/default_user", {})
    await write("delete limit", "DELETE", f"{limits}/default_user")
    await write("set limit on file service", "PUT", "/services/legacy/limits/users/bob", {"qpm": 30})
    await write(
        "create MCP service", "POST", "/services", {"name": "wiki", "kind": "mcp", "paths": ["/wiki"]}
    )
    await write("delete service", "DELETE", "/services/wiki")
    await gateway.request_json(
        "DELETE", "/services/chat/quota?principal=bob"
    )  # audited, but ignores idempotency keys

    headers = {"sec-fetch-site": "same-origin"}
    sign_in = await gateway.request("/gateway/sign-in", b"key=erin-key", principal=None, headers=headers)
    cookie = sign_in.headers["set-cookie"].partition(";")[0]
    for label, workspace, service in [("new", "sales", "+"), ("rerouted", "default", "sales-mistral")]:
        form = {"name": f"{workspace}-mistral", "model": "mistral", "workspace": workspace}
        form |= {"service": service, "fallback": "shared"}
        await submit(f"console create with {label} service", "/new/endpoint", **form)
    await submit("console create", "/new/endpoint", name="lab", model="mistral", workspace="research")
    await submit("console buy", "/endpoints/lab/add", starts_at="2027-04-01T00:00")
    await submit("console renew", f"/reservations/{scheduled['id']}/renew")
    return {"writes": writes, "reads": await scenario.read_paths(gateway, ["/reservations"])}


async def send_queued_request(gateway):
    """Make one request wait for capacity, so that the history has a wait duration."""
    gateway.clock.now = TRAFFIC_TIME - 60
    await gateway.chat(model="queued")
    gateway.clock.advance(59.875)
    request = gateway.chat(model="queued").start()
    await asyncio.sleep(0.05)
    gateway.clock.now = TRAFFIC_TIME
    assert (await request).status == 200


def format_json(value, depth):
    """Format `value` with one line for each entry of its first `depth` levels."""
    if not depth:
        return json.dumps(value, separators=(",", ":"))
    entries = (f"{json.dumps(key)}: {format_json(item, depth - 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + "\n}"


def write_json(name, value, depth=2):
    (FIXTURE_DIRECTORY / name).write_text(format_json(value, depth) + "\n")


def select_documented(python_surface):
    """Keep all exports, and the attributes, methods and parameters that the user docs name in code."""
    pages = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"```python.*?```|`[^`\n]+`", text, re.DOTALL))
    words = set(re.findall(r"\w+", code))
    selected = {}
    for owner, features in python_surface.items():
        name = owner.removesuffix("()").rpartition(".")[2]
        if owner.endswith(" bases"):
            features = [base for base in features if not base.startswith("_")]
        elif owner.endswith("()") and not re.search(rf"\b{name}\(", code):
            continue
        elif owner not in surface.MODULES:
            features = [feature for feature in features if feature.partition("@")[0] in words]
        if features:
            selected[owner] = features
    selected["gateway_client.RetryPolicy"].remove("wait")  # the docs' `wait` is a field of the metrics
    return selected


async def generate_storage(directory):
    original, copy = directory / "original", directory / "copy"
    async with run_gateway({"dir": str(original)}) as gateway:
        write_json("writes-sqlite.json", await record_writes(gateway))
        openapi = await gateway.request_json("GET", "/openapi.json")
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("counters"))
    with RedisServer(directory) as server:
        for storage in {"dir": str(original)}, scenario.make_redis_storage(server, copy):
            async with run_gateway(storage) as gateway:
                await send_queued_request(gateway)
                await scenario.send_traffic(gateway)
        keys = scenario.list_counter_keys(server.client.keys())
        write_json("redis.json", {key: server.client.get(key).hex() for key in keys}, depth=1)
    assert scenario.get_live_counters_path(original).exists()
    shutil.copy(original / "counters/saved.msgpack", FIXTURE_DIRECTORY)
    for name in "ledger", "ledger-history":
        with closing(sqlite3.connect(original / f"{name}.db")) as connection:
            (FIXTURE_DIRECTORY / f"{name}.sql").write_text("\n".join(connection.iterdump()) + "\n")
    return openapi


async def generate_responses(directory):
    local, replicated = directory / "local", directory / "replicated"
    scenario.restore_databases(local)
    scenario.restore_saved_counters(local)
    async with run_gateway({"dir": str(local)}) as gateway:
        responses = await scenario.observe_upgrade(gateway)
        errors = await scenario.send_invalid_requests(gateway)
    for code, summary in errors.items():
        assert f'"code": "{code}"' in json.dumps(summary), (code, summary)
    write_json("errors.json", errors, depth=1)
    write_json("responses.json", responses)
    scenario.restore_databases(replicated)
    with RedisServer(directory) as server:
        async with run_gateway(scenario.restore_redis(server, replicated)) as gateway:
            for phase, summaries in (await scenario.observe_upgrade(gateway)).items():
                assert_compatible(summaries, responses[phase])
        keys = {
            "lmdb": scenario.list_counter_keys(scenario.read_saved_counters(local / "counters")),
            "redis": scenario.list_counter_keys(server.client.keys()),
            "metrics": scenario.list_metric_keys(local),
        }
    (FIXTURE_DIRECTORY / "keys.json").write_text(json.dumps(keys, indent=1) + "\n")


async def generate_postgresql(directory):
    programs = Path(require_program("initdb")).resolve().parent
    server = PostgresServer(programs)
    try:
        url = server.create_database()
        async with run_gateway({"dir": str(directory / "postgresql"), "ledger": url}) as gateway:
            write_json("writes-postgresql.json", await record_writes(gateway))
        dump = subprocess.check_output([programs / "pg_dump", "--inserts", "--no-owner", url], text=True)
    finally:
        server.remove()
    # Session settings and psql commands differ between PostgreSQL versions.
    lines = [
        line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET ", "SELECT "))
    ]
    (FIXTURE_DIRECTORY / "ledger-postgresql.sql").write_text("\n".join(lines) + "\n")


async def generate_fixtures(directory):
    commit = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True)
    assert commit.startswith("bdf9fe4"), f"gateway_middleware in {CHECKOUT} is not version 0.1.0"
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    openapi = await generate_storage(directory)
    await generate_responses(directory)
    await generate_postgresql(directory)
    sections = {
        "python": select_documented(surface.describe_python()),
        "config": surface.describe_config(),
        "cli": surface.describe_cli(),
        "openapi": surface.describe_openapi(openapi),
    }
    write_json("surface.json", sections)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(generate_fixtures(Path(temporary_directory)))
