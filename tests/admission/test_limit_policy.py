"""Which limit levels apply to a principal."""

import pytest

from tests.support.formats import make_completion


async def test_service_without_limits_is_unlimited(make_gateway):
    assert await make_gateway().count_admitted(200) == 200


async def test_service_limit_is_shared_by_all_principals(make_gateway):
    gateway = make_gateway({"service": {"qpm": 5}, "users": {"bob": {"qpm": 100}}})
    assert await gateway.count_admitted(3, "alice") == 3
    assert await gateway.count_admitted(10, "bob") == 2


async def test_default_limit_is_counted_per_principal(make_gateway):
    gateway = make_gateway({"default_user": {"qpm": 3}})
    assert [await gateway.count_admitted(5, principal) for principal in ("alice", "bob", "etl")] == [3, 3, 3]


async def test_user_limit_overrides_lower_default(make_gateway):
    gateway = make_gateway({"default_user": {"qpm": 2}, "users": {"alice": {"qpm": 6}}})
    assert [await gateway.count_admitted(10, principal) for principal in ("alice", "bob")] == [6, 2]


async def test_user_limit_overrides_higher_group_limit_and_does_not_consume_it(make_gateway):
    gateway = make_gateway(
        {"groups": {"lab": {"qpm": 8}}, "users": {"alice": {"qpm": 2}}},
        groups={"alice": ["lab"], "bob": ["lab"]},
    )
    assert [await gateway.count_admitted(10, principal) for principal in ("alice", "bob")] == [2, 8]


@pytest.mark.parametrize("level", ["users", "groups", "per_member"])
async def test_specific_level_replaces_default_in_every_dimension(make_gateway, level):
    owner = "alice" if level == "users" else "lab"
    gateway = make_gateway(
        {"default_user": {"qpm": 1}, level: {owner: {"tpm": 50_000}}}, groups={"alice": ["lab"]}
    )
    assert await gateway.count_admitted(20) == 20


async def test_limit_applies_only_to_its_principal_kind(make_gateway):
    gateway = make_gateway(
        {
            "default_user": {"qpm": 1},
            "users": {"etl": {"qpm": 7}},
            "service_principals": {"etl": {"qpm": 4}, "alice": {"qpm": 7}},
        }
    )
    assert [await gateway.count_admitted(10, principal) for principal in ("etl", "alice")] == [4, 1]


async def test_group_limit_is_shared_by_members(make_gateway):
    gateway = make_gateway({"groups": {"lab": {"qpm": 5}}}, groups={"alice": ["lab"], "etl": ["lab"]})
    assert await gateway.count_admitted(3, "alice") == 3
    assert await gateway.count_admitted(10, "etl") == 2
    assert await gateway.count_admitted(10, "bob") == 10


async def test_default_applies_to_member_of_group_without_limit(make_gateway):
    gateway = make_gateway(
        {"default_user": {"qpm": 2}, "groups": {"lab": {"qpm": 9}}}, groups={"alice": ["other"]}
    )
    assert await gateway.count_admitted(10) == 2


async def test_largest_per_member_limit_applies(make_gateway):
    gateway = make_gateway(
        {"per_member": {"free": {"qpm": 2}, "pro": {"qpm": 5}}},
        groups={"alice": ["free", "pro"], "bob": ["pro", "free"], "carol": ["free"]},
    )
    admitted_counts = [await gateway.count_admitted(10, principal) for principal in ("alice", "bob", "carol")]
    assert admitted_counts == [5, 5, 2]


async def test_group_limit_and_per_member_limit_both_apply(make_gateway):
    gateway = make_gateway(
        {"groups": {"lab": {"qpm": 5}}, "per_member": {"lab": {"qpm": 3}}},
        groups={"alice": ["lab"], "bob": ["lab"]},
    )
    assert [await gateway.count_admitted(10, principal) for principal in ("alice", "bob")] == [3, 2]
    assert (await gateway.chat("bob")).error["level"] == "group"


async def test_duplicate_group_is_charged_once(make_gateway):
    gateway = make_gateway({"groups": {"lab": {"qpm": 6, "tpm": 9000}}}, groups={"alice": ["lab", "lab"]})
    assert await gateway.count_admitted(10) == 6
    assert await gateway.get_used_tokens() == 60


@pytest.mark.parametrize("group_order", [["small", "large"], ["large", "small"]])
async def test_member_of_two_groups_gets_larger_limit_instead_of_sum(make_gateway, group_order):
    gateway = make_gateway(
        {"groups": {"small": {"qpm": 10}, "large": {"qpm": 30}}}, groups={"alice": group_order}
    )
    assert await gateway.count_admitted(50) == 30


async def test_member_of_two_groups_is_charged_to_both(make_gateway):
    gateway = make_gateway(
        {"groups": {"small": {"qpm": 10}, "large": {"qpm": 30}}},
        groups={"alice": ["small", "large"], "bob": ["small"], "carol": ["large"]},
    )
    await gateway.count_admitted(4)
    assert [await gateway.count_admitted(40, principal) for principal in ("bob", "carol")] == [6, 26]


async def test_request_is_admitted_while_any_group_has_capacity(make_gateway):
    gateway = make_gateway(
        {"groups": {"small": {"qpm": 3}, "large": {"qpm": 8}}},
        groups={"alice": ["large", "small"], "bob": ["large"]},
    )
    assert await gateway.count_admitted(8, "bob") == 8
    assert await gateway.count_admitted(10) == 3


async def test_only_group_with_most_remaining_capacity_accrues_debt(make_gateway):
    gateway = make_gateway(
        {"groups": {"small": {"tpm": 1000}, "large": {"tpm": 3000}}},
        groups={"alice": ["small", "large"], "bob": ["small"], "carol": ["large"]},
    )
    await gateway.consume_tokens(7000)
    assert [await gateway.get_used_tokens(principal) for principal in ("bob", "carol")] == [1000, 7000]


@pytest.mark.parametrize("hold", ["learned", "max_tokens", "none"])
async def test_tokens_count_against_every_group_for_one_window(make_gateway, clock, hold):
    gateway = make_gateway(
        {"groups": {"small": {"tpm": 1000}, "large": {"tpm": 3000}}},
        groups={"alice": ["small", "large"], "bob": ["small"], "carol": ["large"]},
        hold=hold,
    )
    await gateway.consume_tokens(500)
    for elapsed_seconds, tokens in ((59, 500), (2, 0)):
        clock.advance(elapsed_seconds)
        assert [await gateway.get_used_tokens(principal) for principal in ("bob", "carol")] == [
            tokens,
            tokens,
        ]


async def test_qpm_only_group_and_tpm_only_group_both_apply(make_gateway, clock):
    gateway = make_gateway({"groups": {"a": {"qpm": 3}, "b": {"tpm": 5000}}}, groups={"alice": ["a", "b"]})
    assert await gateway.count_admitted(10) == 3
    clock.advance(61)
    await gateway.consume_tokens(5000)
    assert (await gateway.chat()).error["dimension"] == "tokens"


@pytest.mark.parametrize(
    ("tokens_per_request", "expected_count", "dimension"), [(10, 5, "requests"), (500, 2, "tokens")]
)
async def test_first_exhausted_dimension_denies(
    make_gateway, model, tokens_per_request, expected_count, dimension
):
    gateway = make_gateway({"default_user": {"qpm": 5, "tpm": 1000}})
    model.default = make_completion(2, tokens_per_request - 2)
    assert await gateway.count_admitted(10, max_tokens=1) == expected_count
    assert (await gateway.chat()).error["dimension"] == dimension


async def test_service_limit_denial_does_not_consume_principal_limit(make_gateway, clock):
    gateway = make_gateway({"service": {"qpm": 10}, "default_user": {"qpm": 10, "tpm": 9000}})
    await gateway.count_admitted(10, "bob")
    clock.advance(50)
    assert await gateway.count_admitted(50) == 0
    clock.advance(11)
    assert await gateway.get_used_tokens() == 0
    assert await gateway.count_admitted(20) == 10


async def test_principal_limit_denial_does_not_consume_service_limit(make_gateway):
    gateway = make_gateway({"service": {"qpm": 10}, "users": {"alice": {"qpm": 1}}})
    assert await gateway.count_admitted(50) == 1
    assert await gateway.count_admitted(20, "bob") == 9


@pytest.mark.parametrize("zero_limit", [{"qpm": 0}, {"tpm": 0}, {"requests": "0/second"}])
@pytest.mark.parametrize("level", ["service", "default_user", "users.alice", "groups.lab", "per_member.lab"])
async def test_zero_limit_denies_first_request_with_403(make_gateway, model, level, zero_limit):
    level, _, owner = level.partition(".")
    gateway = make_gateway(
        {level: {owner: zero_limit} if owner else zero_limit}, groups={"alice": ["lab"]}, hold="none"
    )
    response = await gateway.chat()
    assert (response.status, model.request_count) == (403, 0)
    assert "retry-after" not in response.headers


async def test_zero_default_admits_only_principals_with_own_limit(make_gateway):
    gateway = make_gateway({"default_user": {"qpm": 0}, "users": {"alice": {"qpm": 5}}})
    assert [(await gateway.chat(principal)).status for principal in ("alice", "bob")] == [200, 403]


async def test_zero_group_limit_does_not_deny_member_of_another_group(make_gateway):
    gateway = make_gateway({"groups": {"a": {"qpm": 0}, "b": {"qpm": 4}}}, groups={"alice": ["a", "b"]})
    assert await gateway.count_admitted(10) == 4


async def test_services_have_separate_counters(make_gateway):
    limits = {"default_user": {"qpm": 2}}
    services = {name: {"models": [name], "limits": limits} for name in ("big", "small")}
    gateway = make_gateway(top_level={"services": services})
    assert [await gateway.count_admitted(5, model=name) for name in services] == [2, 2]
