"""Audit target matching, and limits for names that match no principal."""

import pytest

from gateway_middleware import Principal


async def test_audit_target_matches_its_subpaths_and_no_sibling(managed_gateway):
    for name in ("chat2", "Chat", "c_at"):
        await managed_gateway.request_json("POST", "/services", {"name": name, "paths": [f"/{name}"]})
    for name in ("chat", "chat2", "Chat", "c_at"):
        await managed_gateway.request_json("PUT", f"/services/{name}/limits/service", {"qpm": 5})

    async def list_targets(target):
        return [entry["target"] for entry in await managed_gateway.list_items(f"/audit?target={target}")]

    for target in ("services/chat", "services/chat/", "services/chat/limits/service"):
        assert await list_targets(target) == ["services/chat/limits/service"]
    assert await list_targets("services/c_at") == ["services/c_at/limits/service", "services/c_at"]
    assert await list_targets("services/%25") == []


@pytest.mark.parametrize(
    ("limit_path", "is_unmatched"),
    [
        ("users/zed", True),
        ("users/etl", True),
        ("service_principals/bob", True),
        ("groups/reserch", True),
        ("per_member/bob", True),
        ("users/bob", False),
        ("service_principals/etl", False),
        ("groups/research", False),
        ("default_user", False),
    ],
)
async def test_limit_that_matches_no_api_key_is_saved_and_marked(managed_gateway, limit_path, is_unmatched):
    assert (await managed_gateway.request_json("PUT", f"/services/chat/limits/{limit_path}", {"qpm": 5}))[
        "matches_nobody"
    ] == is_unmatched
    assert [
        limit["matches_nobody"]
        for limit in (await managed_gateway.request_json("GET", "/services/chat"))["limits"]
    ] == [is_unmatched]


async def test_quota_reason_reports_a_name_with_no_api_key(managed_gateway):
    for name, is_unmatched in {"nobody": True, "bob": False}.items():
        quota = await managed_gateway.request_json("GET", f"/services/chat/quota?principal={name}")
        assert ("matches no principal in [keys]" in quota["reason"]) == is_unmatched


async def test_names_are_never_unmatched_with_custom_authentication(open_managed_gateway):
    managed_gateway = open_managed_gateway(identify=lambda _: Principal("erin", ["platform"]))
    assert not (await managed_gateway.request_json("PUT", "/services/chat/limits/users/zed", {"qpm": 5}))[
        "matches_nobody"
    ]
    assert (
        "[keys]"
        not in (await managed_gateway.request_json("GET", "/services/chat/quota?principal=zed"))["reason"]
    )


@pytest.mark.parametrize("limit_path", ["default_user", "users/bob", "groups/research"])
async def test_quota_reason_says_enforced_when_a_shadow_limit_exists(managed_gateway, limit_path):
    await managed_gateway.request_json(
        "PUT", f"/services/chat/limits/{limit_path}", {"qpm": 5, "shadow": True}
    )
    reason = (await managed_gateway.request_json("GET", "/services/chat/quota", principal="bob"))["reason"]
    assert "no enforced limit of its own or of a group, and there is no enforced default" in reason
