"""The API's mount, routing, OpenAPI document, input validation and CSRF check."""

import json
import random
import re
from itertools import repeat
from urllib.parse import quote

import pytest

from gateway_middleware import Principal
from tests.support.managed_gateway import get_status_and_code

EDGE_CASE_STRINGS = [
    "",
    " ",
    "\x00",
    "a\n",
    "é💥",
    "-1",
    "9" * 30,
    "x" * 5000,
    "%",
    "../..",
    "`$.units`",
    "${HOME}",
]
EDGE_CASE_VALUES = [
    *EDGE_CASE_STRINGS,
    "\ud800",
    None,
    True,
    -1,
    0,
    1e308,
    float("nan"),
    10**40,
    [],
    [[]],
    [""],
    {},
    1e8,
]
MALFORMED_BODIES = [
    b"",
    b"null",
    b"[]",
    b"{",
    b"\xff\xfe{}",
    b'{"name": "\xff"}',
    b'{"\xff": 1}',
    b'{"a":' + b"[" * 99_999,
]
VALID_BODIES = {
    "Workload": {"requests_per_minute": 1e8, "input_tokens": 1, "output_tokens": 1},
    "NewEndpoint": {"name": "new", "model": "llama-4", "units": 50, "term_months": 1},
    "NewReservation": {"units": 50, "term_months": 1},
    "NewService": {"name": "new", "paths": ["/new"]},
}


async def test_only_health_is_public_and_routing_errors_use_the_envelope(managed_gateway):
    health = await managed_gateway.request("/gateway/health", method="GET", principal=None)
    assert (health.status, health.json) == (200, {"status": "ok"})
    assert (await managed_gateway.request_api("GET", "/openapi.json", principal=None)).status == 401
    assert get_status_and_code(await managed_gateway.request_api("GET", "/nothing")) == (404, "not_found")
    wrong_method = await managed_gateway.request_api("DELETE", "/endpoints")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "GET, POST")
    assert managed_gateway.model.request_count == 0


async def test_mount_passes_through_to_the_app_without_admins(open_managed_gateway):
    managed_gateway = open_managed_gateway(top_level={"admins": []})
    await managed_gateway.request_api("GET", "/models")
    assert managed_gateway.model.last_request.path == "/gateway/api/models"


@pytest.mark.parametrize("path", ["/proxy/ops/gw/api/openapi.json", "/ops/gw/api/openapi.json"])
async def test_api_follows_mount_and_root_path(open_managed_gateway, path):
    managed_gateway = open_managed_gateway(top_level={"mount": "/ops/gw"})
    response = await managed_gateway.request(path, method="GET", root_path="/proxy")
    assert response.json["servers"] == [{"url": "/proxy/ops/gw/api"}]


async def test_openapi_document_is_complete_and_matches_responses(managed_gateway):
    document = await managed_gateway.request_json("GET", "/openapi.json")
    for kind, name in re.findall(r'"#/components/(\w+)/([^"]+)"', json.dumps(document)):
        assert name in document["components"][kind]
    ids = [operation["operationId"] for path in document["paths"].values() for operation in path.values()]
    assert len(set(ids)) == len(ids)

    purchase = document["paths"]["/endpoints/{name}/reservations"]["post"]
    assert [parameter["name"] for parameter in purchase["parameters"]] == ["name", "Idempotency-Key"]
    name = purchase["responses"]["201"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    properties = document["components"]["schemas"][name]["properties"]
    assert properties.keys() == (await managed_gateway.reserve_capacity()).keys()
    assert properties["total_price"]["type"] == "string"


async def test_oversized_body_is_rejected_before_it_is_fully_read(managed_gateway):
    response = await managed_gateway.request_api("POST", "/services", repeat(b" " * 65_536, 10_000))
    assert get_status_and_code(response) == (413, "body_too_large")
    assert response.read_chunk_count < 10


async def test_no_invalid_input_on_any_route_causes_a_500(managed_gateway):
    reservation = await managed_gateway.reserve_capacity()
    await managed_gateway.request_json("POST", "/services", {"name": "ask", "paths": ["/ask"]})
    document, rng, statuses = (
        await managed_gateway.request_json("GET", "/openapi.json"),
        random.Random(3),
        set(),
    )

    async def send_request(method, template, path_params, body, query="", headers=None):
        path = "/gateway/api" + template.format_map(path_params)
        response = await managed_gateway.request(
            path, body, method=method, principal="erin", query=query, headers=headers
        )
        assert response.status < 400 or (
            response.status < 500 and 0 < len(response.error["message"]) < 1000
        ), response
        statuses.add(response.status)

    for template, operations in document["paths"].items():
        name = "ask" if template.startswith("/services") else "research-llama"
        path_params = {
            "name": name,
            "model": "llama-4",
            "id": reservation["id"],
            "level": "users",
            "principal": "bob",
        }
        for method, operation in operations.items():
            method, valid_body, fields = method.upper(), {}, []
            if "requestBody" in operation:
                kind = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[
                    -1
                ]
                valid_body, fields = (
                    VALID_BODIES.get(kind, {}),
                    document["components"]["schemas"][kind]["properties"],
                )
                for body in MALFORMED_BODIES:
                    await send_request(method, template, path_params, body)
            for field in [*fields, *(EDGE_CASE_STRINGS if fields else [])]:
                for value in EDGE_CASE_VALUES if field in fields else [1]:
                    await send_request(
                        method,
                        template,
                        path_params,
                        valid_body | {field: rng.choice([value, value, [value]])},
                    )
            for parameter in operation["parameters"]:
                key = parameter["name"]
                for text in EDGE_CASE_STRINGS:
                    if parameter["in"] == "path":
                        await send_request(method, template, path_params | {key: text}, valid_body)
                    elif parameter["in"] == "query":
                        await send_request(
                            method, template, path_params, valid_body, query=f"{key}={quote(text)}"
                        )
                    else:
                        await send_request(
                            method,
                            template,
                            path_params,
                            valid_body,
                            headers={key.lower(): text.encode().decode("latin-1")},
                        )
    assert statuses >= {200, 201, 400, 404, 409, 412, 422}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 201),
        ({"sec-fetch-site": "same-origin", "origin": "https://gateway.example.com"}, 201),
        ({"origin": "https://internal:8000"}, 201),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"origin": "https://other.example.com"}, 403),
        ({"origin": "null"}, 403),
    ],
)
async def test_cross_origin_purchase_with_a_cookie_is_rejected(open_managed_gateway, headers, status):
    managed_gateway = open_managed_gateway(
        identify=lambda request: Principal(request.cookies["user"], ["platform"])
    )
    session_headers = {"cookie": "user=erin", "host": "internal:8000"}
    await managed_gateway.reserve_capacity(headers=session_headers)
    assert (await managed_gateway.create_reservation(headers=session_headers | headers)).status == status
    assert len(await managed_gateway.list_items("/reservations", headers=session_headers | headers)) == (
        2 if status == 201 else 1
    )


async def test_cross_origin_request_with_an_api_key_is_accepted(managed_gateway):
    await managed_gateway.reserve_capacity(headers={"sec-fetch-site": "cross-site"})
    assert await managed_gateway.get_coverage() == 50


@pytest.mark.parametrize(
    ("method", "path", "status", "allow"),
    [
        ("HEAD", "/models", 200, None),
        ("GET", "/models/", 200, None),
        ("GET", "/models//", 404, None),
        ("GET", "", 404, None),
        ("GET", "/endpoints/preview", 404, None),
        ("HEAD", "/reservations/res_1/renew", 405, "POST"),
        ("POST", "/services/chat/", 405, "GET, PATCH, DELETE"),
        ("GET", "/services/chat/limits/users/a/b", 405, "PUT, DELETE"),
    ],
)
async def test_routing_follows_authentication_and_never_redirects(
    managed_gateway, method, path, status, allow
):
    assert (await managed_gateway.request_api(method, path, principal=None)).status == 401
    response = await managed_gateway.request_api(method, path)
    assert (response.status, response.headers.get("allow")) == (status, allow)
    assert (response.headers["cache-control"], response.headers["content-type"]) == (
        "no-store",
        "application/json",
    )
