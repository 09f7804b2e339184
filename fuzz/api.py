"""Fuzz the management API from its OpenAPI document, on a gateway that this script serves on loopback.

    python -m fuzz.api [--postgres] [--seconds 60] [--seed N]

First each field of each route gets each edge-case value in turn, in an otherwise valid request. Then
Schemathesis generates requests, as an admin and as an unprivileged principal. No response may be a 5xx or
violate the document, and every error must be listed in docs/api.md. Schemathesis loads this module's hooks.
"""

import argparse
import asyncio
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from threading import Thread
from urllib.parse import quote, urlencode

import httpx
import schemathesis
import uvicorn
from schemathesis.errors import FailureGroup
from starlette.responses import JSONResponse

from gateway_middleware import GatewayMiddleware

ROOT = Path(__file__).parents[1]
CHECKS = [
    "not_a_server_error",
    *(f"{aspect}_conformance" for aspect in ("status_code", "content_type", "response_schema")),
    "check_documented_error",
]
PRINCIPALS = "admin", "plain"
SERVICE = {"name": "made", "models": ["made"]}
ORDER = {"units": 50, "term_months": 1}
BODIES = {
    "NewEndpoint": {"name": "new", "model": "llama", "workspace": "spare", **ORDER},
    "NewReservation": ORDER,
    "NewService": {"name": "new", "models": ["new"]},
    "Workload": {"requests_per_minute": 60, "input_tokens": 100, "output_tokens": 10},
}
EDGE_CASE_VALUES = [
    *("", " ", "\x00", "a\x00", "\ud800", "a\nb", "a\n", "\x85", "\uffff", "\U0001f600" * 256, "x" * 5000),
    *(
        "%",
        "'",
        "..",
        "*",
        "/*",
        "/\U0001f600",
        "/gateway/*",
        "${HOME}",
        "{0}",
        "group:",
        "reserved:",
        "²",
        "٣",
    ),
    *("NaN", "sNaN", "-Infinity", "1e999999999", "9" * 5000, "1/0 second", f"1/{'9' * 150} day", "0/second"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999-23:59", "0001-01-01", "9999-12-31", "9999-12"),
    *("IgAi", "Ilx1MDAwMCI", "Ilx1ZDgwMCI", "NDYxMTY4NjAxODQyNzM4NzkwNA"),  # cursors: NUL, a surrogate, 2**62
    *(0, -1, 2**31, 2**63, 10**14, 10**400, 1e308, 5e-324, None, True, [], {}),
]


def _load_documented_errors():
    """Return the status and code of each error in docs/api.md."""
    table = (ROOT / "docs/api.md").read_text().partition("## Errors")[2]
    rows = re.findall(r"^\| ([\d, ]+) \| (.*?) \|", table, re.MULTILINE)
    return {
        (int(status), code)
        for statuses, codes in rows
        for status in statuses.split(",")
        for code in re.findall(r"\w+", codes)
    }


DOCUMENTED_ERRORS = _load_documented_errors()


@schemathesis.check
def check_documented_error(context, response, case):
    """Check that an error is documented, and that a schema-valid request passes schema validation."""
    if response.status_code < 400 or not response.content:
        return
    if response.status_code == 400 and len(str(response.request.url)) > 65_535:
        return  # uvicorn rejects this itself
    assert response.content.startswith(b"{"), "The error is not JSON"
    error = response.json()["error"]
    assert (response.status_code, error["code"]) in DOCUMENTED_ERRORS, (
        f"{error['code']} is not in docs/api.md"
    )
    if case.meta and case.meta.generation.mode.is_positive:
        is_schema_error = re.search(
            r"Expected `|Invalid |unknown key|is missing|not valid JSON", error["message"]
        )
        assert not is_schema_error, "The document allows this, and the API does not"


def get_valid_path_params(path, reservation):
    """Return the values of each path parameter of `path` that name existing resources."""
    names = ["made", "chat"] if path.startswith("/services") else ["ours", "app", "reserved:llama"]
    levels = ["users", "groups", "per_member"] if "{principal}" in path else ["default_user", "service"]
    return {"name": names, "model": ["llama"], "id": [reservation], "level": levels, "principal": ["plain"]}


@schemathesis.hook
def before_call(context, case, kwargs):
    choices = random.Random(repr((case.path_parameters, case.query, case.body)))
    names = get_valid_path_params(case.path, os.environ["FUZZ_RESERVATION"])
    for key in names.keys() & {"name", "model", "id"} & (case.path_parameters or {}).keys():
        if choices.random() < 0.9:
            case.path_parameters[key] = choices.choice(names[key])


@schemathesis.hook
def after_call(context, case, response):
    if (case.method, case.path, response.status_code) == ("DELETE", "/services/{name}", 204):
        with _create_client(case.operation.base_url, "admin") as admin:
            admin.post("/services", json=SERVICE)


def iter_edge_case_requests(document, path, operation, reservation):
    """Yield the path parameters, query and body of valid requests with one edge-case value each."""
    schemas = document["components"]["schemas"]
    valid_params = {key: names[0] for key, names in get_valid_path_params(path, reservation).items()}
    content = operation.get("requestBody", {}).get("content")
    kind = content and content["application/json"]["schema"]["$ref"].rpartition("/")[2]
    body = BODIES.get(kind, {}) if kind else None
    yield valid_params, {}, body
    for value in EDGE_CASE_VALUES:
        text = str(value).encode(errors="surrogatepass")
        for parameter in operation["parameters"]:
            if parameter["in"] == "path" and text.strip(b"."):
                yield {**valid_params, parameter["name"]: text}, {}, body
            elif parameter["in"] == "query":
                yield valid_params, {parameter["name"]: text}, body
        for key, schema in schemas[kind]["properties"].items() if kind else ():
            variants = [[value]] if '"array"' in json.dumps(schema) else [value]
            variants += [[{"app": value}], [{str(value): 1}]] if key == "route" else []
            yield from ((valid_params, {}, {**body, key: variant}) for variant in variants)


def sweep_edge_cases(url, reservation):
    """Send every edge-case request as an admin, and return whether all responses passed the checks."""
    statuses, failure_count = Counter(), 0
    with _create_client(url, "admin") as admin:
        document = admin.get("/openapi.json").json()
        schema = schemathesis.openapi.from_dict(document)
        checks = schemathesis.checks.CHECKS.get_by_names(CHECKS)
        # Previews go first, because some purchases succeed only once.
        for path, methods in sorted(document["paths"].items(), key=lambda item: "preview" not in item[0]):
            for method, operation in methods.items():
                for names, query, body in iter_edge_case_requests(document, path, operation, reservation):
                    target = path.format(**{key: quote(name, safe="") for key, name in names.items()})
                    content = None if body is None else json.dumps(body)
                    response = admin.request(method, f"{target}?{urlencode(query)}", content=content)
                    statuses[response.status_code] += 1
                    problems = []
                    try:
                        case = schema[path][method].Case(path_parameters=dict.fromkeys(names, "x"))
                        case.validate_response(response, checks=checks)
                    except FailureGroup as failures:
                        problems += [failure.title for failure in failures.exceptions]
                    if response.is_success and method != "get" and path.startswith("/services"):
                        problems += exercise_and_restore(
                            admin, response.json()["name"] if method == "post" else "made"
                        )
                    if problems:
                        failure_count += 1
                        request_line = f"{method} {target:.80} {query!a:.80} {body!a:.160}"
                        print(f"{request_line}: {response.status_code}, {problems}", flush=True)
    print(
        f"Edge cases: {statuses.total():,} requests, {failure_count} failures, {dict(statuses)}", flush=True
    )
    return not failure_count


def exercise_and_restore(admin, service):
    """Return the 5xx errors from using `service` after it accepted an edge-case value, and restore it."""
    responses = [
        admin.post(admin.base_url.join("/v1/chat/completions"), json={"model": service}),
        admin.get(f"/services/{service}/quota"),
        admin.delete(f"/services/{service}"),
    ]
    if service == SERVICE["name"]:
        admin.post("/services", json=SERVICE).raise_for_status()
    return [
        f"then {response.status_code} from {response.url.path}"
        for response in responses
        if response.is_server_error
    ]


def run_schemathesis(url, reservation, principal, directory, seconds, seed):
    """Run Schemathesis as `principal`, and return whether it found no failure."""
    checks = ",".join(CHECKS)
    command = [Path(sys.executable).with_name("st"), "run", f"{url}/openapi.json", "--checks", checks]
    command += ["--header", f"Authorization: Bearer {principal}-key", "--phases", "fuzzing", "--no-shrink"]
    command += ["--max-time", str(seconds), "--max-examples", "25", "--seed", str(seed), "--warnings", "off"]
    command += ["--suppress-health-check", "all", "--continue-on-failure"]
    hooks = {"SCHEMATHESIS_HOOKS": "fuzz.api", "PYTHONPATH": str(ROOT), "FUZZ_RESERVATION": reservation}
    return subprocess.run(command, cwd=directory, env={"PATH": os.environ["PATH"], **hooks}).returncode == 0


def _create_client(url, principal):
    headers = {"authorization": f"Bearer {principal}-key", "content-type": "application/json"}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False, timeout=60)


@contextmanager
def serve_gateway(storage):
    """Serve a gateway with a reservation and some traffic. Yield the API's URL and the reservation's id."""
    limits = {"default_user": {"qpm": 2}, "service": {"qpm": 1, "shadow": True}}
    config = {
        "admins": ["admin"],
        "keys": {name: {"key": f"{name}-key"} for name in PRINCIPALS},
        "workspaces": {"spare": {}},
        "models": {"llama": {"tokens_per_unit": 100, "unit_price": {"1": 60, "3": 51}, "max_units": 10**6}},
        "services": {"chat": {"models": ["llama"], "route": ["reserved:llama", "app"], "limits": limits}},
        "storage": storage,
    }
    model = JSONResponse({"usage": {"prompt_tokens": 9, "completion_tokens": 3}})
    server = uvicorn.Server(
        uvicorn.Config(app := GatewayMiddleware(model, config), lifespan="off", ws="none", log_level="error")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with _create_client(url := f"{origin}/gateway/api", "admin") as admin:
                created = admin.post("/endpoints", json={"name": "ours", "model": "llama", **ORDER})
                admin.post("/services", json=SERVICE).raise_for_status()
            for principal in PRINCIPALS * 3:
                with _create_client(origin, principal) as client:
                    client.post("/v1/chat/completions", json={"model": "llama"})
            yield url, created.raise_for_status().json()["reservations"][0]["id"]
        finally:
            server.should_exit = True
            thread.join()
            asyncio.run(app.gateway.close())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--postgres", action="store_true", help="keep the ledger in a temporary PostgreSQL server"
    )
    parser.add_argument("--seconds", type=int, default=60, help="for Schemathesis, per principal; 0 skips it")
    parser.add_argument(
        "--sweep", action=argparse.BooleanOptionalAction, default=True, help="send the edge cases"
    )
    parser.add_argument("--seed", type=int, default=datetime.now(UTC).toordinal())
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        storage = {"dir": directory}
        if arguments.postgres:
            from tests.support.databases import PostgresServer
            from tests.support.programs import require_program

            postgres = PostgresServer(Path(require_program("initdb")).resolve().parent)
            stack.callback(postgres.remove)
            storage["ledger"] = postgres.create_database()
        served = stack.enter_context(serve_gateway(storage))
        passed = [sweep_edge_cases(*served)] if arguments.sweep else []
        for principal in PRINCIPALS if arguments.seconds else ():
            passed.append(run_schemathesis(*served, principal, directory, arguments.seconds, arguments.seed))
    sys.exit(0 if all(passed) else "FAILED")


if __name__ == "__main__":
    main()
