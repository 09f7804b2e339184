"""`gateway init` and `check`."""

import json
import re
from pathlib import Path

import pytest

from gateway_client import AsyncGatewayClient
from gateway_middleware import GatewayMiddleware, create_app

CONFIG = Path("gateway.toml")


async def test_init_config_lets_only_the_admin_buy(run, serve, model):
    admin_key = (await run("init")).stdout.strip()
    bob_key = json.loads((await run("keys new bob --json")).stdout)["key"]
    assert admin_key not in CONFIG.read_text()
    assert bob_key not in CONFIG.read_text()

    url = await serve(GatewayMiddleware(model, CONFIG))
    purchase_command = f"endpoints create mine --model llama-4 --units 50 --months 1 --yes --url {url}"
    assert "HTTP 403" in (await run(f"{purchase_command} --api-key {bob_key}", exit_code=1)).stderr
    assert "active" in (await run(f"{purchase_command} --api-key {admin_key}")).stdout


async def test_commented_out_settings_are_valid(run, monkeypatch):
    await run("init")
    monkeypatch.setenv("PROVIDER_KEY", "secret")
    CONFIG.write_text(re.sub(r"^# (?=\[|[\w.]+ = )", "", CONFIG.read_text(), flags=re.MULTILINE))
    assert json.loads((await run("check --json")).stdout)["services"][0]["limits"] == 5


async def test_init_never_overwrites(run):
    CONFIG.write_text("# mine")
    result = await run("init", exit_code=1)
    assert ("exists already" in result.stderr, result.stdout, CONFIG.read_text()) == (True, "", "# mine")


@pytest.mark.parametrize("command", ["init nowhere/gateway.toml", "check", "keys new bob"])
async def test_missing_path_is_reported_in_one_line(run, command):
    (error,) = (await run(command, exit_code=1)).stderr.splitlines()
    assert "gateway.toml" in error


async def test_check_names_the_key_and_the_fix_and_writes_nothing(run, tmp_path):
    await run("init")
    assert "reserved:llama-4, app" in (await run("check")).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["gateway.toml"]

    CONFIG.write_text('[services.chat]\nroute = ["ap"]')
    error = (await run("check", exit_code=1)).stderr
    assert error == "Error: services.chat.route: no endpoint 'ap'. Did you mean 'app'?\n"


async def test_check_identify_option_supplies_an_identity(run):
    CONFIG.write_text("[services.chat.limits]\ndefault_user = { qpm = 1 }")
    await run("check", exit_code=1)
    await run("check --identify")


async def test_init_url_config_serves_before_and_after_a_purchase(run, serve, upstream):
    result = await run(f"init --url {upstream.url}/v1")
    assert "gateway serve gateway.toml" in result.stderr
    check_result = await run("check --standalone")
    assert (check_result.stderr, "needs an app" in check_result.stdout) == ("", False)
    url = await serve(create_app(CONFIG, access_log=False))
    async with AsyncGatewayClient(url, result.stdout.strip()) as gateway:
        assert (await gateway.chat("llama-4", "Hello")).endpoint == "shared"
        await gateway.endpoints.create("mine", model="llama-4", units=50, term_months=1)
        assert (await gateway.chat("llama-4", "Hello")).endpoint == "mine"


async def test_commented_out_standalone_settings_are_valid(run, monkeypatch):
    await run("init --url http://localhost:8001/v1")
    monkeypatch.setenv("PROVIDER_KEY", "secret")
    CONFIG.write_text(re.sub(r"^# (?=\[|[\w.]+ = )", "", CONFIG.read_text(), flags=re.MULTILINE))
    await run("check --standalone")


@pytest.mark.parametrize(
    "url", ["", "localhost:8001", "http://localhost/v1/chat/completions", "http://a/\x7f"]
)
async def test_init_with_invalid_url_writes_nothing(run, url):
    assert (await run(f"init --url '{url}'", exit_code=1)).stderr.startswith("Error: --url: ")
    assert not CONFIG.exists()


async def test_check_standalone_lists_all_required_changes_in_one_error(run):
    await run("init")
    assert "check --standalone" in (await run("check")).stdout
    (error,) = (await run("check --standalone", exit_code=1)).stderr.splitlines()
    assert re.search(
        r"models\.llama-4\.url: is missing.*services\.chat\.route: .*Remove 'app' from it", error
    )
    assert "default" not in error
    CONFIG.write_text(CONFIG.read_text().replace(', "app"]', "]").replace("# url = ", "url = ", 1))
    await run("check --standalone")


@pytest.mark.parametrize(("storage", "has_ledger"), [('storage.dir = "state"', True), ("", False)])
async def test_check_reports_that_the_ledger_is_unchecked(run, storage, has_ledger):
    Path("gateway.toml").write_text(f"{storage}\n[services.chat]\n")
    assert ("The ledger was not checked" in (await run("check")).stdout) == has_ledger
    result = await run("check --json")
    assert ("The ledger was not checked" in result.stderr) == has_ledger
    assert json.loads(result.stdout)["models"] == []


async def test_check_warns_of_entries_that_have_no_effect(run):
    CONFIG.write_text(
        'keys.alice.key = "secret"\nendpoints.spare.tpm = 5\n'
        '[services.chat]\nquery = ["alice", "group:typo"]\n'
        "limits.users = { alcie.qpm = 1, alice.qpm = 1 }\n"
    )
    result = await run("check")
    assert result.exit_code == 0
    key_paths = [command.split(": ")[1] for command in result.stderr.splitlines()]
    assert key_paths == ["endpoints.spare", "services.chat.limits.users.alcie", "services.chat.query"]
