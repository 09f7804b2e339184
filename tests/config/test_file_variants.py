"""Variants of a config file's encoding, line endings and number formats."""

import pytest

from gateway_middleware import ConfigError, load_config
from gateway_middleware.config.databricks import parse_rate_limits

REFERENCE_TOML = """
keys.alice.key = "hunter2"
storage.dir = "state"

[endpoints.paid]
url = "https://api.example.com/v1"
price = { input = 2 }

[services.chat.limits]
service = { qpm = 60, tpm = 20000 }
users.alice = { requests = "5/hour" }
"""


@pytest.fixture
def load_text(tmp_path):
    def load_text(text):
        (tmp_path / "gateway.toml").write_bytes(text.encode())
        return load_config(tmp_path / "gateway.toml")

    return load_text


@pytest.mark.parametrize(
    ("original", "replacement"),
    [("\n", "\r\n"), ("\nkeys", "\ufeffkeys"), ("60", '"60"'), ("20000", "2e4"), ("= 2 ", "= 2.000 ")],
)
def test_equivalent_variant_loads_same_config(load_text, original, replacement):
    assert load_text(REFERENCE_TOML.replace(original, replacement)) == load_text(REFERENCE_TOML)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("qpm", "QPM", r"service\.QPM: .*'qpm'"),
        ("20000", '"20,000"', r"service\.tpm: .*Write 20_000"),
        ("20000", "20,000", "line 10.*Write tpm = 20_000"),
        ("20000", '"20.000"', r"service\.tpm: .*Write 20_000"),
        ("20000", "20.000", r"service\.tpm: .*Write 20_000"),
        ('"hunter2"', "\u201chunter2\u201d", "line 2.*curly quote"),
        ("key = ", "key =\xa0", "line 2.*no-break space"),
        ("5/hour", "5/0 hours", r"alice\.requests: cannot parse"),
        ("= 2 ", '= "1e999999999" ', r"paid\.price: .*up to"),
        ("= 2 ", '= "1e-999999999" ', r"paid\.price: .*from"),
        ("api.example", r"api\\example", r"paid\.url: expected"),
        ("api.example", "api..\xe9xample", r"paid\.url: expected"),
        ("state", r"~\u0000", r"storage\.dir: .*NUL"),
        ("qpm", r'"a\nb"', r"service\.a\\nb: unknown key"),
        pytest.param("users.alice", "users." + "a" * 257, r"limits\.users: .*up to 256", id="long name"),
        pytest.param("60", "9" * 5000, "too long", id="long number"),
        pytest.param("60", "0x" + "f" * 5000, r"service\.qpm: .*100 digits", id="long hexadecimal"),
        pytest.param("60", "[" * 5000, "too deep", id="deep"),
    ],
)
def test_ambiguous_or_invalid_variant_error_names_location_and_fix(load_text, original, replacement, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load_text(REFERENCE_TOML.replace(original, replacement))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("count", "message"), [(rb'"7\ud800"', "an integer"), (b"9" * 5000, "number")], ids=["surrogate", "long"]
)
def test_databricks_import_rejects_invalid_count(count, message):
    with pytest.raises(ConfigError, match=message):
        parse_rate_limits(b'[{"renewal_period": "minute", "tokens": %s}]' % count)
