"""Services, limits and quotas through the API."""

import asyncio

import pytest

from gateway_middleware import GatewayMiddleware
from gateway_middleware.server.validation import validate_standalone_config
from tests.support.managed_gateway import MANAGER, get_status_and_code

ASK = {"name": "ask", "paths": ["/ask"], "manage": ["dave"]}


async def test_service_matches_requests_from_creation_to_deletion(managed_gateway):
    assert (await managed_gateway.request("/ask", principal=None)).status == 200
    assert (await managed_gateway.request_api("POST", "/services", ASK | {"query": ["alice"]})).status == 201
    assert [
        (await managed_gateway.request("/ask", principal=name)).status for name in (None, "bob", "alice")
    ] == [
        401,
        403,
        200,
    ]
    await managed_gateway.request_json(
        "PATCH", "/services/ask", {"query": None, "route": ["reserved:llama-4", "app"]}
    )
    assert (await managed_gateway.request("/ask", principal="bob")).overflow == "capacity"
    await managed_gateway.request_json("PUT", "/services/ask/limits/service", {"qpm": 0})
    await managed_gateway.request_json("DELETE", "/services/ask")
    assert (await managed_gateway.request("/ask", principal=None)).status == 200
    assert (await managed_gateway.request_json("POST", "/services", ASK))["limits"] == []
    assert (await managed_gateway.request("/ask")).status == 200


async def test_limit_applies_immediately_and_an_update_keeps_usage(open_managed_gateway):
    managed_gateway = open_managed_gateway({"default_user": {"qpm": 1}}, route=["app"])
    path = "/services/chat/limits/users/bob"
    limit = await managed_gateway.request_json("PUT", path, {"qpm": 3}, principal=MANAGER)
    assert (limit["level"], limit["principal"], limit["qpm"], limit["source"]) == ("users", "bob", 3, "api")
    assert (
        await managed_gateway.count_admitted(9, "bob"),
        await managed_gateway.count_admitted(9, "alice"),
    ) == (3, 1)
    await managed_gateway.request_json("PUT", path, {"requests": "5/minute"})
    assert await managed_gateway.count_admitted(9, "bob") == 2
    await managed_gateway.request_json("DELETE", path)
    managed_gateway.clock.advance(61)
    assert await managed_gateway.count_admitted(9, "bob") == 1


async def test_principal_name_may_contain_any_printable_text(managed_gateway):
    name = "spiffe://corp/ns/Zoë'; DROP TABLE gateway_limits; --"
    await managed_gateway.request_json("PUT", f"/services/chat/limits/service_principals/{name}", {"qpm": 3})
    assert (await managed_gateway.request_json("GET", "/services/chat"))["limits"][0]["principal"] == name


async def test_invalid_or_file_owned_change_is_rejected_and_changes_nothing(open_managed_gateway):
    managed_gateway = open_managed_gateway({"users": {"alice": {"qpm": 5}}})
    await managed_gateway.request_json("POST", "/services", {"name": "tools", "kind": "mcp"})
    before, limits = await managed_gateway.dump_state(), "/services/chat/limits"
    for method, path, body, status, code, reason in [
        (
            "PUT",
            f"{limits}/users/alice",
            {"qpm": 9},
            409,
            "owned_by_file",
            "services.chat.limits.users.alice",
        ),
        ("PATCH", "/services/chat", {"route": ["app"]}, 409, "owned_by_file", "[services.chat]"),
        ("DELETE", "/services/chat", b"", 409, "owned_by_file", "[services.chat]"),
        ("POST", "/services", ASK | {"name": "chat"}, 409, "name_taken", "already"),
        ("POST", "/services", {"name": "twin"}, 422, "invalid_value", "the model calls"),
        ("POST", "/services", ASK | {"route": ["ap"]}, 422, "invalid_value", "Did you mean 'app'?"),
        ("POST", "/services", ASK | {"route": ["https://example.com"]}, 422, "invalid_value", "no endpoint"),
        ("POST", "/services", ASK | {"url": "https://example.com"}, 422, "invalid_value", "unknown key"),
        ("POST", "/services", ASK | {"paths": ["/gateway/x"]}, 422, "invalid_value", "management API"),
        ("POST", "/services", ASK | {"models": [" "]}, 422, "invalid_value", "is empty"),
        ("PUT", "/services/tools/limits/service", {"tpm": 9}, 422, "invalid_value", "MCP"),
        ("PUT", f"{limits}/service", {"requests": "lots"}, 422, "invalid_value", "cannot parse"),
        ("PUT", f"{limits}/service", {"requests": f"1/{10**40} years"}, 422, "invalid_value", "cannot parse"),
        ("PUT", f"{limits}/service", {"requests": "9/day"}, 422, "invalid_value", "survive a restart"),
        ("PUT", f"{limits}/service", b"", 400, "invalid_json", "JSON"),
        ("PUT", f"{limits}/user/bob", {"qpm": 9}, 422, "invalid_value", "Did you mean 'users'?"),
        ("PUT", f"{limits}/users", {"qpm": 9}, 422, "invalid_value", "needs one"),
        ("PUT", f"{limits}/service/bob", {"qpm": 9}, 422, "invalid_value", "has none"),
        ("DELETE", f"{limits}/users/bob", b"", 404, "not_found", "users.bob"),
        ("PUT", "/services/chit/limits/service", {"qpm": 9}, 404, "not_found", "Did you mean 'chat'?"),
    ]:
        response = await managed_gateway.request_api(method, path, body)
        assert get_status_and_code(response) == (status, code), (path, body)
        assert reason in response.error["message"], (path, body)
    assert await managed_gateway.dump_state() == before


async def test_environment_variables_are_not_expanded_in_api_input(managed_gateway, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "secret")
    created = await managed_gateway.request_json("POST", "/services", ASK | {"query": ["${PROVIDER_KEY}"]})
    assert created["query"] == ["${PROVIDER_KEY}"]


async def test_max_group_limits_holds_under_concurrent_writes_until_raised(managed_gateway):
    await managed_gateway.request_json("POST", "/services", ASK)
    requests = [
        managed_gateway.request_api("PUT", f"/services/ask/limits/groups/team{n}", {"qpm": 9})
        for n in range(8)
    ]
    rejected = [response for response in await asyncio.gather(*requests) if response.status != 200]
    assert list(map(get_status_and_code, rejected)) == [(409, "too_many_limits")] * 3
    assert "max_group_limits = 6" in rejected[0].error["message"]
    await managed_gateway.request_json("PATCH", "/services/ask", {"max_group_limits": 6})
    await managed_gateway.request_json("PUT", "/services/ask/limits/groups/more", {"qpm": 9})


async def test_write_with_a_stale_if_match_is_rejected(managed_gateway):
    created = await managed_gateway.request_api("POST", "/services", ASK)
    if_match = {"if-match": created.headers["etag"]}
    assert if_match["if-match"] == f'"{created.json["version"]}"'
    changed = await managed_gateway.request_api("PATCH", "/services/ask", {"hold": "none"}, headers=if_match)
    assert (
        changed.headers["etag"] == (await managed_gateway.request_api("GET", "/services/ask")).headers["etag"]
    )
    for method, path, body in [
        ("PATCH", "", {"query": []}),
        ("DELETE", "", b""),
        ("PUT", "/limits/service", {}),
    ]:
        response = await managed_gateway.request_api(method, f"/services/ask{path}", body, headers=if_match)
        assert get_status_and_code(response) == (412, "version_mismatch")
    assert await managed_gateway.request_json("GET", "/services/ask") == changed.json


async def test_manager_edits_limits_and_permissions_and_only_an_admin_edits_routes(managed_gateway):
    await managed_gateway.request_json("POST", "/services", ASK)
    await managed_gateway.request_json(
        "PATCH", "/services/ask", {"query": ["bob"], "route": ["app"]}, principal=MANAGER
    )
    before = await managed_gateway.dump_state()
    for principal, method, path, body in [
        (MANAGER, "POST", "/services", {"name": "new", "paths": ["/new"]}),
        (MANAGER, "PATCH", "/services/ask", {"route": ["reserved:llama-4"]}),
        (MANAGER, "PATCH", "/services/ask", {"paths": ["/*"]}),
        (MANAGER, "DELETE", "/services/ask", b""),
        ("bob", "PATCH", "/services/ask", {"manage": ["bob"]}),
        ("bob", "PUT", "/services/ask/limits/users/bob", {"qpm": 99}),
        ("bob", "DELETE", "/services/chat/quota", b""),
        ("bob", "GET", "/services/chat/quota?principal=alice", b""),
        ("bob", "GET", "/services/chat/quota?group=sales", b""),
        ("alice", "GET", "/services/ask/quota", b""),
        ("bob", "GET", "/audit", b""),
    ]:
        assert get_status_and_code(
            await managed_gateway.request_api(method, path, body, principal=principal)
        ) == (
            403,
            "permission_denied",
        ), path
    assert await managed_gateway.dump_state() == before


async def test_quota_reports_applicable_limits_reason_and_remaining(open_managed_gateway):
    managed_gateway = open_managed_gateway(
        {"service": {"qpm": 50}, "per_member": {"research": {"qpm": 3}}}, route=["app"]
    )

    async def get_remaining(path="", **options):
        quota = await managed_gateway.request_json("GET", f"/services/chat/quota{path}", **options)
        return {line["level"]: line["remaining"] for line in quota["limits"]}

    await managed_gateway.count_admitted(2)
    assert (
        await get_remaining(principal="alice")
        == await get_remaining("?principal=alice")
        == {"service": 48, "per_member": 1}
    )
    assert (
        "its groups apply: research"
        in (await managed_gateway.request_json("GET", "/services/chat/quota", principal="bob"))["reason"]
    )
    assert await get_remaining("?principal=zoe&group=x&group=research") == {"service": 48, "per_member": 3}

    await managed_gateway.request_json("DELETE", "/services/chat/quota?principal=alice", principal=MANAGER)
    assert await get_remaining(principal="alice") == {"service": 48, "per_member": 3}
    (entry,) = await managed_gateway.list_items("/audit")
    assert (entry["action"], entry["target"]) == ("quota.clear", "services/chat/quota/alice")


@pytest.mark.parametrize(
    ("declared", "added", "has_conflict"),
    [
        ({}, {"paths": ["/v1/chat/completions"]}, True),
        ({}, {"paths": ["//v1/messages/"]}, True),
        ({}, {"paths": ["/v1/*"]}, True),
        ({}, {"paths": ["/team/v2/*"]}, True),
        ({"models": ["a"]}, {"paths": ["/v1/*"], "models": ["a"]}, True),
        ({"models": ["a"]}, {"paths": ["/v1/*"], "kind": "mcp"}, True),
        ({"paths": ["/app/*"]}, {"paths": ["/app/ask"]}, True),
        ({"paths": ["/app/*"]}, {"paths": ["/app/ask"], "models": ["a"]}, True),
        ({"paths": ["/app/*"]}, {"paths": ["/app/a*"]}, True),
        ({"paths": ["/*"]}, {}, True),
        ({"paths": ["/*"]}, {"kind": "mcp"}, True),
        ({}, {"paths": ["/ask/*", "/*"]}, False),
        ({}, {"models": ["b"]}, False),
        ({"models": ["a"]}, {"paths": ["/v1/*"]}, False),
        ({"paths": ["/app/ask"]}, {"paths": ["/app/*"]}, False),
    ],
)
async def test_service_cannot_override_the_paths_of_a_file_service(
    open_managed_gateway, declared, added, has_conflict
):
    response = await open_managed_gateway(**declared).request_api(
        "POST", "/services", {"name": "new", **added}
    )
    assert response.status == (409 if has_conflict else 201)
    assert not has_conflict or (response.error["code"], response.error["param"]) == ("owned_by_file", "paths")


async def test_service_cannot_be_updated_to_the_paths_of_a_file_service(managed_gateway):
    await managed_gateway.request_json("POST", "/services", ASK)
    assert get_status_and_code(
        await managed_gateway.request_api("PATCH", "/services/ask", {"paths": ["/v1/*"]})
    ) == (
        409,
        "owned_by_file",
    )


async def test_version_leaks_nothing_about_hidden_limits(managed_gateway):
    async def get_etags():
        return [
            (await managed_gateway.request_api("GET", "/services/chat", principal=name)).headers["etag"]
            for name in ("bob", MANAGER)
        ]

    first = await get_etags()
    await managed_gateway.request_json("PUT", "/services/chat/limits/users/alice", {"qpm": 3})
    second = await get_etags()
    await managed_gateway.request_json("PUT", "/services/chat/limits/users/bob", {"qpm": 3})
    assert first[0] == second[0] != (await get_etags())[0]
    assert first[1] != second[1]


async def test_managers_of_a_new_service_cannot_read_the_audit_log_of_a_deleted_one(managed_gateway):
    await managed_gateway.request_json("POST", "/services", ASK | {"manage": ["alice"]})
    await managed_gateway.request_json("PUT", "/services/ask/limits/users/carol", {"qpm": 3})
    await managed_gateway.request_json("DELETE", "/services/ask")
    await managed_gateway.request_json("POST", "/services", ASK | {"manage": ["bob"]})
    assert [entry["id"] for entry in await managed_gateway.list_items("/audit", principal="bob")] == [4]
    assert len(await managed_gateway.list_items("/audit")) == 4


async def test_limit_for_a_malformed_principal_name_is_rejected(managed_gateway):
    await managed_gateway.request_json("PUT", "/services/chat/limits/users/bob", {"qpm": 3})
    before = await managed_gateway.dump_state()
    for name, reason in [
        ("users/bob/", "ends in '/'"),
        ("users/bob//", "ends in '/'"),
        ("users/group:research", "'groups'"),
        ("groups/group:research", "'research'"),
        ("users/ bob", "space"),
        ("tools/search ", "space"),
        *((f"users/b{character}ob", "control characters") for character in "\0\n\x1b\x85\u200b\u202e"),
        ("users/" + "b" * 257, "256"),
    ]:
        response = await managed_gateway.request_api("PUT", f"/services/chat/limits/{name}", {"qpm": 9})
        assert get_status_and_code(response) == (422, "invalid_value"), name
        assert reason in response.error["message"], name
    assert get_status_and_code(
        await managed_gateway.request_api("DELETE", "/services/chat/limits/users/bob/")
    ) == (
        404,
        "not_found",
    )
    assert await managed_gateway.dump_state() == before
    await managed_gateway.request_json("PUT", "/services/chat/limits/groups//" + "b" * 255, {"qpm": 9})


async def test_every_key_can_be_set_and_null_restores_its_default(managed_gateway):
    defaults = await managed_gateway.request_json("POST", "/services", {"name": "tools", "kind": "mcp"})
    keys = {
        "paths": ["/tools"],
        "query": ["bob"],
        "manage": ["bob"],
        "route": ["app"],
        "fallback_on": [503, "4xx"],
        "refusal_status": 200,
        "hold": "none",
        "max_limits": 1,
        "max_group_limits": 1,
        "critical": ["bob"],
        "headroom": 0.5,
        "max_wait": 1,
        "max_waiting": 1,
    }
    assert keys.items() <= (await managed_gateway.request_json("PATCH", "/services/tools", keys)).items()
    restored = await managed_gateway.request_json("PATCH", "/services/tools", dict.fromkeys(keys))
    assert restored == await managed_gateway.request_json("GET", "/services/tools")
    assert {key: restored[key] for key in keys} == {key: defaults[key] for key in keys}


async def test_service_is_validated_by_check_config(open_managed_gateway, monkeypatch):
    monkeypatch.setattr(
        GatewayMiddleware, "check_config", lambda self, config: validate_standalone_config(config)
    )
    managed_gateway = open_managed_gateway(llama={"url": "http://127.0.0.1:9/v1"})
    response = await managed_gateway.request_api("POST", "/services", ASK)
    assert get_status_and_code(response) == (422, "invalid_value")
    assert "services.ask.route: goes to 'app'" in response.error["message"]
    await managed_gateway.request_json("POST", "/services", ASK | {"route": ["reserved:llama-4"]})
    assert get_status_and_code(
        await managed_gateway.request_api("PATCH", "/services/ask", {"route": ["app"]})
    ) == (
        422,
        "invalid_value",
    )
