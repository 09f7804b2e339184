"""Validation of the config keys for models, workspaces, the ledger and the management API."""

import re
from decimal import Decimal

import pytest

from gateway_middleware import ConfigError, GatewayMiddleware, load_config

MODEL = {"tokens_per_unit": 4800, "unit_price": {"1": 60.00, "3": 51.10}}
VALID_CONFIG = {
    "admins": ["alice"],
    "keys": {"alice": {"key": "alice-key"}},
    "models": {"llama-4": MODEL},
    "services": {"chat": {"route": ["reserved:llama-4"]}},
    "storage": {"dir": ".gateway"},
}
NO_IDENTITY = {"keys": {}, "admins": []}


def make_model_overrides(**settings):
    return {"models": {"llama-4": MODEL | settings}}


def test_model_has_documented_defaults_and_exact_prices():
    llama = load_config(VALID_CONFIG).models["llama-4"]
    assert (llama.unit_step, llama.effective_min_units, llama.max_units) == (50, 50, None)
    assert llama.unit_price == {1: Decimal(60), 3: Decimal("51.1")}
    assert load_config(load_config(VALID_CONFIG)) == load_config(VALID_CONFIG)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"storage": {}}, 'admins: needs a ledger. Add: [storage] dir = ".gateway"'),
        ({"storage": {}, "admins": []}, "models: needs a ledger"),
        (
            {"storage": {"dir": "x", "counters": "redis://127.0.0.1"}},
            'Add: [storage] ledger = "${DATABASE_URL}"',
        ),
        ({"storage": {"ledger": "sqlite:///:memory:"}}, "cannot be in memory"),
        ({"storage": {"ledger": "mysql://me:hunter2@db/x"}}, "storage.ledger: expected"),
        ({"keys": {}}, "admins: requires a verified identity source"),
        ({"identity": "address"}, "admins: requires a verified identity source"),
        (
            NO_IDENTITY | {"workspaces": {"a": {"members": ["b"]}}},
            "workspaces: requires a verified identity source",
        ),
        (NO_IDENTITY | make_model_overrides(url="https://example.com/v1"), "'reserved:llama-4' is a URL"),
        ({"workspaces": {"a b": {}}}, "workspaces.a b: invalid name"),
        ({"mount": "/"}, "mount: expected a path"),
        ({"mount": "/gateway/"}, "mount: expected a path"),
        ({"services": {"chat": {"paths": ["/gateway/*"]}}}, "where the management API is"),
        ({"services": {"chat": {"route": ["reserved:lama-4"]}}}, "Did you mean 'llama-4'?"),
        ({"services": {"chat": {"route": ["llama-4"]}}}, "Did you mean 'reserved:llama-4'?"),
        ({"services": {"t": {"kind": "mcp", "route": ["reserved:llama-4"]}}}, "an MCP service cannot"),
        ({"models": {"llama-4": {"unit_price": {"1": 1}}}}, "models.llama-4.tokens_per_unit: missing"),
        ({"models": {"llama 4": MODEL}}, "invalid name"),
        (make_model_overrides(unit_price={}), "unit_price: is empty"),
        (make_model_overrides(unit_price={"1": 60, "3": 60}), "unit_price.3: a longer term must cost less"),
        (make_model_overrides(unit_price={"0": 60}), "unit_price.0: expected an integer from 1"),
        (make_model_overrides(unit_price={"1": -1}), "unit_price.1: expected an amount"),
        (make_model_overrides(unit_price={"1": 1e30}), "unit_price.1: expected at most"),
        (make_model_overrides(min_units=75), "min_units: must be a multiple of unit_step"),
        (make_model_overrides(max_units=10), "max_units: is below the smallest reservation"),
        (make_model_overrides(api_key="secret"), "models.llama-4.api_key: there is no url"),
    ],
)
def test_invalid_setting_is_rejected_at_load_with_key_path(overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        load_config(VALID_CONFIG | overrides)
    assert "hunter2" not in str(raised.value)


def test_config_repr_masks_ledger_password():
    assert "hunter2" not in repr(
        load_config(VALID_CONFIG | {"storage": {"ledger": "postgres://me:hunter2@db/x"}})
    )


@pytest.mark.parametrize("storage", ['dir = "state"', 'ledger = "sqlite:///state/ledger.db"'])
async def test_ledger_path_is_relative_to_config_directory_with_special_characters(tmp_path, storage):
    directory = tmp_path / "100%25 new? #1"
    directory.mkdir()
    (directory / "gateway.toml").write_text(f"[storage]\n{storage}")
    await GatewayMiddleware(None, directory / "gateway.toml").gateway.close()
    assert (directory / "state" / "ledger.db").stat().st_size
