"""Config files, and the import of Databricks' limits."""

import tempfile
from pathlib import Path

from fuzz.targets import register_target
from gateway_middleware import ConfigError, load_config
from gateway_middleware.config.databricks import parse_rate_limits
from gateway_middleware.config.rates import DIMENSIONS, parse_rates
from tests.support.gateway import make_chat_config

_DIRECTORY = tempfile.TemporaryDirectory()
_CONFIG_PATH = Path(_DIRECTORY.name, "gateway.toml")
_SECRET = 'keys.zed.key = "hunter2"\n'


@register_target(
    b'keys.a = { key = "k", groups = ["g"] }\nstorage.dir = "~/d"\n[services.c]\npaths = ["/a/*"]\n'
    b'fallback_on = [429, "5xx"]\nlimits.users.a = { qpm = "60", tokens = "9/second; 90/2 hours" }\n',
    b'storage.dir = "d"\nservices.c.route = [{ e = 1 }, "app"]\n[endpoints.e]\nurl = "http://h:1/v1"\n'
    b'api_key = "${HOME}"\nbudget = "2.5/day"\nprice = { input = "3" }\nexpires_at = 2027-06-30T00:00:00Z\n',
    b'admins = ["a"]\nstorage.ledger = "sqlite:///~/l"\n[models.m]\ntokens_per_unit = 1\nurl = "http://[::1]"\n'
    b'unit_price = { 1 = 60, 3 = "51.5" }\napi_key_file = "k"\n',
)
def parse_config(data):
    """Check that a file is rejected without leaking a secret, or loads identically with CRLF and a BOM."""
    _CONFIG_PATH.write_bytes(_SECRET.encode() + data)
    try:
        loaded = load_config(_CONFIG_PATH)
    except ConfigError as error:
        assert "hunter2" not in str(error)  # noqa: PT017
        return
    for service in loaded.services.values():
        for _, limit in service.limits.iter_limits():
            assert all(rate.period > 0 for dimension in DIMENSIONS for rate in parse_rates(limit, dimension))
    _CONFIG_PATH.write_text(_CONFIG_PATH.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert load_config(_CONFIG_PATH) == loaded


@register_target(
    [{"key": "user", "renewal_period": "minute", "calls": 5}, {"renewal_period": "minute", "tokens": "7"}],
    {
        "name": "mcp-services/a",
        "config": {
            "rate_limits": [
                {
                    "key": "RATE_LIMIT_KEY_USER_GROUP",
                    "principal": "a.b",
                    "renewal_period": "RATE_LIMIT_RENEWAL_PERIOD_HOUR",
                    "requests": 1,
                }
            ]
        },
    },
)
def import_databricks_limits(data):
    """Check that imported limits load as a config, with every principal name unchanged."""
    try:
        imported = parse_rate_limits(data)
    except ConfigError:
        return
    limits = {}
    for (level, *name), table in imported.limits.items():
        limits[level] = {**limits.get(level, {}), name[0]: table} if name else table
    source = make_chat_config(
        limits, max_limits=999, max_group_limits=999, top_level={"storage": {"dir": "d"}}
    )
    loaded = load_config(source).services["chat"].limits
    assert {key for key, _ in loaded.iter_limits()} == {".".join(level) for level in imported.limits}
