import json
import tomllib
from pathlib import Path

import pytest

from gateway_middleware import Principal, load_config
from tests.support.gateway import GatewayHarness


def make_entry(key, period="MINUTE", **fields):
    return {"key": f"RATE_LIMIT_KEY_{key}", "renewal_period": f"RATE_LIMIT_RENEWAL_PERIOD_{period}", **fields}


def make_legacy_entry(key=None, **fields):
    return {"key": key, "renewal_period": "minute", **fields}


CURRENT_ENTRIES = [
    make_entry("SERVICE", requests=600, tokens=200_000),
    make_entry("USER_DEFAULT", requests=2),
    make_entry("USER", principal="alice@example.com", requests=3),
    make_entry("SERVICE_PRINCIPAL", principal="0a1b-etl", tokens="0"),
    make_entry("USER_GROUP", principal="Data Science", requests=4),
]
LEGACY_ENTRIES = [
    make_legacy_entry(calls=600, tokens=200_000),
    make_legacy_entry("user", calls=2, principal=""),
    make_legacy_entry("user", principal="alice@example.com", calls=3, tokens=None),
    make_legacy_entry("service_principal", principal="0a1b-etl", tokens=0),
    make_legacy_entry("user_group", principal="Data Science", calls=4),
]
LIMITS = {
    "service": {"qpm": 600, "tpm": 200_000},
    "default_user": {"qpm": 2},
    "users": {"alice@example.com": {"qpm": 3}},
    "service_principals": {"0a1b-etl": {"tpm": 0}},
    "groups": {"Data Science": {"qpm": 4}},
}


@pytest.fixture
def import_services(run):
    """A function that imports a document, runs `gateway check` on the output, and returns its services."""

    async def import_services(document, options="", encoding="utf-8"):
        Path("limits.json").write_text(json.dumps(document, ensure_ascii=False), encoding)
        output = (await run(f"import limits.json {options}")).stdout_bytes
        Path("gateway.toml").write_bytes(output)
        await run("check")
        return tomllib.loads(output.decode())["services"]

    return import_services


@pytest.mark.parametrize(
    ("document", "name"),
    [
        (CURRENT_ENTRIES, "chat"),
        (LEGACY_ENTRIES, "chat"),
        ({"rate_limits": CURRENT_ENTRIES}, "chat"),
        (
            {"name": "model-services/main.ml.llama", "config": {"rate_limits": CURRENT_ENTRIES}},
            "main.ml.llama",
        ),
        (
            {
                "name": "llama",
                "config": {"served_entities": []},
                "ai_gateway": {"rate_limits": LEGACY_ENTRIES},
            },
            "llama",
        ),
    ],
)
async def test_current_and_legacy_formats_give_the_same_limits(import_services, document, name):
    assert await import_services(document) == {name: {"limits": LIMITS}}


async def test_tables_only_output_is_enforced(run):
    output = (await run("import - --tables-only --service llm", stdin=json.dumps(CURRENT_ENTRIES))).stdout
    principals = {
        "Bearer alice-key": Principal("alice@example.com"),
        "Bearer bob-key": Principal("bob", ["Data Science"]),
        "Bearer carol-key": Principal("carol"),
    }
    gateway = GatewayHarness(
        tomllib.loads(output), identify=lambda request: principals[request.headers["authorization"]]
    )
    assert [await gateway.count_admitted(9, principal) for principal in ("carol", "alice", "bob")] == [
        2,
        3,
        4,
    ]


async def test_entries_for_one_level_are_merged_to_the_lowest_rate(import_services):
    entries = [
        make_entry("USER_DEFAULT", "HOUR", requests=900, tokens=50_000),
        *(make_entry("USER_DEFAULT", requests=count) for count in (60, 30, 90)),
    ]
    limits = (await import_services(entries))["chat"]["limits"]
    assert limits == {"default_user": {"requests": "30/minute; 900/hour", "tokens": "50000/hour"}}


async def test_mcp_service_keeps_its_kind_and_rejects_token_limits(import_services, run):
    document = {"name": "mcp-services/main.ml.search", "config": {"rate_limits": CURRENT_ENTRIES[1:2]}}
    assert (await import_services(document))["main.ml.search"]["kind"] == "mcp"
    assert (await import_services(CURRENT_ENTRIES[1:2], "--kind mcp"))["tools"]["kind"] == "mcp"
    assert (
        "no tokens to count"
        in (await run("import - --kind mcp", stdin=json.dumps(CURRENT_ENTRIES), exit_code=1)).stderr
    )


async def test_long_list_raises_the_service_limit_caps(import_services):
    service = (
        await import_services(
            [make_entry("USER_GROUP", principal=f"g{index}", requests=1) for index in range(21)]
        )
    )["chat"]
    assert (service["max_limits"], service["max_group_limits"]) == (21, 21)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_names_are_escaped(import_services, encoding):
    names = ["a.b", 'x" = { qpm = 9 } #', "back\\slash", "José 🙂", "007", "true", "[admins]", "$5 plan"]
    names += ["Data\xa0Science", "🧑\u200d🎨 Design"]
    await import_services(
        [make_entry("USER", principal=name, requests=1) for name in names], encoding=encoding
    )
    assert list(load_config("gateway.toml").services["chat"].limits.users) == names


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (make_entry("USER", requests=1), "[1].principal: missing"),
        (
            make_entry("USER_DEFAULT", principal="bob", requests=1),
            "[1].principal: this key applies to every principal",
        ),
        (make_entry("USER", principal="${HOME}", requests=1), "is not a valid name"),
        (make_entry("USER", principal='x\nadmins = ["x"]', requests=1), "is not a valid name"),
        (make_entry("USER", principal="$HOME", requests=1), "users.$HOME: a variable"),
        (make_entry("USER_GROUP", principal="g" * 257, requests=1), "257 characters. Use up to 256"),
        (make_entry("REQUEST_TAG", request_tag_key="team", requests=1), "no limits by request tag"),
        (make_entry("TEAM", requests=1), "[1].key: unknown value"),
        (make_entry("SERVICE", "DAY", requests=1), "[1].renewal_period: unknown value"),
        (make_entry("SERVICE", request=1), "Did you mean 'requests'?"),
        (make_entry("SERVICE"), "[1]: limits nothing"),
        ({**make_entry("SERVICE", requests=1), "key": None}, "[1].key: missing"),
        ({"key": "endpoint", "calls": 1}, "[1].renewal_period: missing"),
        *(
            (make_legacy_entry(calls=invalid_value), "[1].calls: expected an integer")
            for invalid_value in (-1, 1.5, True, "1,000", 10**20, float("nan"))
        ),
        ("endpoint", "[1]: expected a table"),
    ],
)
async def test_invalid_entry_is_reported_and_nothing_is_printed(run, entry, message):
    result = await run("import -", stdin=json.dumps([CURRENT_ENTRIES[0], entry]), exit_code=1)
    assert (message in result.stderr, result.stdout) == (True, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ("[{]", "line 1 column 3"),
        (b'["\xe9"]', "is not UTF-8"),
        ('{"endpoints": []}', "has no rate_limits"),
        ('{"rate_limits": {}}', "expected a list"),
        ('[{"calls": 1, "calls": 2}]', "given twice"),
        ('{"name": "a b", "rate_limits": []}', "invalid name"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * 5_000_000, "is over 4,194,304 bytes", id="large"),
    ],
)
async def test_invalid_file_is_reported(run, text, message):
    assert message in (await run("import -", stdin=text, exit_code=1)).stderr


@pytest.mark.parametrize(
    ("missing", "values"),
    [("renewal_period", ["_PERIOD_MINUTE", "_PERIOD_HOUR"]), ("key", ["_KEY_SERVICE", "_KEY_USER_GROUP"])],
)
async def test_missing_field_error_lists_the_valid_values(run, missing, values):
    stdin = json.dumps([{**make_entry("SERVICE", requests=1), missing: None}])
    error = (await run("import -", stdin=stdin, exit_code=1)).stderr
    assert all(text in error for text in (f"{missing}: missing", *values))


async def test_documented_sample_gives_the_documented_limits(import_services):
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    sample = json.loads(manual.partition("```json")[2].partition("```")[0])
    limits = {"service": {"qpm": 600}, "users": {"alice": {"tokens": "80000/hour"}}}
    assert (await import_services(sample))["chat"]["limits"] == limits
