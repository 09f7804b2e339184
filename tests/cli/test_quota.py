"""Shadow limits, budgets and critical principals in the CLI, against a running gateway."""

import re

import pytest

from gateway_client import AsyncGatewayClient
from tests.support.live_gateway import run_live_gateway


@pytest.fixture(autouse=True)
async def _gateway_with_usage(tmp_path, monkeypatch, run):
    config = {
        "workspaces": {"research": {"members": ["bob"], "budget": "50/month"}},
        "endpoints": {"app": {"price": {"output": 125_000}, "budget": "200/day"}},
        "services": {"chat": {"critical": ["bob"]}},
    }
    async with (
        run_live_gateway(tmp_path, **config) as live_gateway,
        AsyncGatewayClient(live_gateway.url, "bob-key") as bob,
    ):
        monkeypatch.setenv("GATEWAY_URL", live_gateway.url)
        monkeypatch.setenv("GATEWAY_API_KEY", "alice-key")
        await run("limits set chat --user bob --qpm 1 --shadow")
        for _ in range(2):
            await bob.chat("llama-4", "Hello")
        yield


async def test_shadow_limit_is_marked_until_it_is_set_again(run):
    assert re.search(r"bob +1/minute .* shadow", (await run("limits list chat")).stdout)
    assert "user (shadow)" in (await run("quota chat --principal bob")).stdout
    assert "enforced" in (await run("limits set chat --user bob --qpm 1")).stdout


async def test_budgets_and_critical_status_are_shown_only_where_they_apply(run):
    assert re.search(r"app .* 2\.00 of 200\.00 per day", (await run("endpoints list")).stdout)
    output = (await run("quota chat --api-key bob-key")).stdout
    assert "The workspace 'research' has spent 2.00 of 50.00 per month." in output
    assert "'bob' is critical" in output
    assert not re.search("research|critical", (await run("quota chat --api-key carol-key")).stdout)
