import json
import re
from decimal import Decimal
from pathlib import Path

import pytest

CONFIG = """
[keys.alice]
key = "${NOT_SET_FOR_PLANNING}"

[models.llama]
tokens_per_unit = 1000
unit_price = { 1 = 60, 3 = 51 }
api_key_file = "missing.key"

[endpoints.shared]
url = "${NOT_SET_FOR_PLANNING}"
api_key = "${NOT_SET_FOR_PLANNING}"
price = { input = 2, output = 8 }

[endpoints.ptu]
capacity = "reserved"
"""
PLAN = "plan trace.csv --config gateway.toml --model llama --fallback shared"


@pytest.fixture(autouse=True)
def _steady_trace_with_one_burst(_clean_environment):
    times = [*range(3601), *(1800 + index / 4 for index in range(100))]
    Path("trace.csv").write_text("time,input,output\n" + "".join(f"{time},1400,100\n" for time in times))
    Path("gateway.toml").write_text(CONFIG)


async def test_table_labels_named_options_and_needs_no_secrets(run):
    text = (await run(PLAN)).stdout
    assert text.startswith("The trace covers 1 hour, with 3,701 requests.")
    assert "Times are seconds" in text
    assert re.search(r"^ +100 +2\.\d% .* cheapest, estimator", text, re.MULTILINE)
    assert re.search(r"^ +250 +0% +15,000\.00 +12,750\.00 +peak", text, re.MULTILINE)
    assert re.search(r"^reserve nothing +0 +- +100\.0% +9,726\.23", text, re.MULTILINE)


async def test_long_table_is_sampled_evenly_with_a_note(run):
    Path("gateway.toml").write_text(CONFIG.replace("tokens_per_unit", "unit_step = 5\ntokens_per_unit"))
    short_output, full_output = [(await run(f"{PLAN} {options}")).stdout for options in ("", "--all")]
    sampled_units, all_units = (
        [int(units) for units in re.findall(r"^ +(\d+) .*%", text, re.MULTILINE)]
        for text in (short_output, full_output)
    )
    assert all_units == list(range(0, all_units[-1] + 1, 5))
    assert set(range(0, all_units[-1], 10)) <= set(sampled_units)
    assert f"--all shows {len(all_units) - len(sampled_units)} more rows." in short_output
    assert "--all" not in full_output


async def test_json_has_the_documented_shape_and_the_summary_goes_to_stderr(run):
    result = await run(f"{PLAN} --json")
    plan = json.loads(result.stdout)
    assert list(plan) == ["options", "cheapest", "peak"]
    assert {tuple(option) for option in plan["options"]} == {
        ("units", "term_months", "overflow_share", "monthly_cost")
    }
    assert plan["cheapest"] == min(plan["options"], key=lambda option: Decimal(option["monthly_cost"]))
    assert plan["peak"] == {"units": 250, "term_months": 3, "overflow_share": 0, "monthly_cost": "12750.00"}
    assert "covers 1 hour" in result.stderr


async def test_html_is_self_contained_and_escapes_names(run):
    Path("gateway.toml").write_text(CONFIG.replace("shared", '"<script>"'))
    await run(f"{PLAN.replace('shared', '<script>')} --html plan.html")
    page = Path("plan.html").read_text()
    assert page.count("<polyline") == 3
    assert all(text in page for text in ("covers 1 hour", "12,750.00", "&lt;script&gt;"))
    assert not re.search(r"<script|<link|src=|https?:", page)


async def test_html_never_overwrites_the_trace(run):
    before = Path("trace.csv").read_text()
    await run(f"{PLAN} --html ./trace.csv", exit_code=1)
    assert Path("trace.csv").read_text() == before


@pytest.mark.parametrize("max_units", [0, 50])
async def test_peak_above_max_units_has_a_warning(run, max_units):
    Path("gateway.toml").write_text(
        CONFIG.replace("tokens_per_unit", f"max_units = {max_units}\ntokens_per_unit")
    )
    assert f"needs 250 units, and max_units is {max_units}." in (await run(f"{PLAN} --html plan.html")).stdout


async def test_hold_none_changes_the_plan(run):
    output_with_holds = (await run(f"{PLAN} --json")).stdout
    Path("gateway.toml").write_text(f'{CONFIG}[services.chat]\nroute = ["reserved:llama"]\nhold = "none"')
    assert (await run(f"{PLAN} --json")).stdout != output_with_holds


async def test_replay_limitations_have_warnings(run):
    warnings = ('hold = "max_tokens"', "1 minute or more apart")
    text = (await run(PLAN)).stdout
    assert not any(warning in text for warning in warnings)
    Path("gateway.toml").write_text(f'{CONFIG}[services.a]\nroute = ["reserved:llama"]\nhold = "max_tokens"')
    Path("trace.csv").write_text("time,input,output\n" + "1/4/27 9:00,9,9\n1/4/27 9:01,9,9\n" * 2)
    text = (await run(PLAN)).stdout
    assert all(warning in text for warning in warnings)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--model lama", "Did you mean 'llama'?"),
        ("--fallback shard", "Did you mean 'shared'?"),
        ("--fallback app", "endpoints.app.price: missing"),
        ("--fallback ptu", "'ptu' is reserved"),
        ("--config none.toml", "none.toml: cannot be read"),
        ("--input-column size", "trace.csv: line 1: there is no column 'size'"),
        ("--time-unit ms", "covers 3.6 seconds"),
        ("--encoding utf-16", "trace.csv: "),
        ("--html nowhere/plan.html", "nowhere/plan.html: No such file"),
    ],
)
async def test_invalid_option_is_named_in_the_error(run, options, error):
    assert error in (await run(f"{PLAN} {options}", exit_code=1)).stderr
