"""`models`, `estimate`, `endpoints` and `reservations`, against a running gateway."""

import json
import re
from decimal import Decimal

import click
import pytest

from tests.support.live_gateway import DAY

CREATE = "endpoints create llama --model llama-4 --workspace research --units 50 --months 3"
ADD = "reservations create llama --units 100 --months 1"

pytestmark = pytest.mark.usefixtures("live_gateway")


async def list_reservations(run):
    return json.loads((await run("reservations list --json")).stdout)


async def test_models_and_estimate_show_each_term(run):
    assert "60.00 for 1 month, 51.00 for 3 months" in (await run("models")).stdout
    line = "estimate llama-4 --rpm 600 --input 3500 --output 300 --cache-hit-rate 0.2"
    output = (await run(line)).stdout
    assert "500 units" in output
    assert re.search(r"3 months +51\.00 +76,500\.00", output)
    assert json.loads((await run(f"{line} --json")).stdout)["quotes"][0]["total_price"] == "30000.00"


async def test_purchase_prompt_shows_the_price_that_is_charged(run):
    results = [await run(CREATE, stdin="y\n"), await run(f"{ADD} --starts-at 2030-03-01", stdin="y\n")]
    first = (await list_reservations(run))[0]
    results.append(await run(f"reservations renew {first['id']} --months 1", stdin="y\n"))
    for result, price in zip(results, ("7,650.00", "6,000.00", "3,000.00"), strict=True):
        assert re.search(f"Price: {price} .*cannot be cancelled.*Buy it", result.stderr, re.DOTALL)
        assert price in result.stdout
    assert "2030-03-01 00:00Z" in results[1].stdout


@pytest.mark.parametrize("stdin", ["n\n", "\n", ""])
async def test_unconfirmed_purchase_buys_nothing(run, stdin):
    assert "Nothing was purchased" in (await run(f"{CREATE} --json", stdin=stdin, exit_code=1)).stderr
    assert await list_reservations(run) == []


async def test_yes_skips_the_prompt_and_stdout_is_only_json(run):
    result = await run(f"{CREATE} --yes --json")
    assert "Buy it" not in result.stderr
    (reservation,) = json.loads(result.stdout)["reservations"]
    assert (reservation["total_price"], reservation["expires_at"]) == ("7650.00", "2030-04-30T12:00:00Z")
    assert json.loads((await run(f"reservations show {reservation['id']} --json")).stdout) == reservation


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{CREATE} --units 75", "multiple of 50"),
        (f"{CREATE} --units -50", "Units come in steps"),
        (f"{CREATE} --months 2", "Use 1 or 3"),
        (f"{CREATE} --model llama4", "Did you mean 'llama-4'?"),
        ("reservations create app --units 50 --months 1", "belongs to the config file"),
        (ADD, "HTTP 404"),
        (f"{CREATE} --api-key bob-key", "needs MANAGE"),
        (f"{CREATE} --units 1050", "are available"),
        (f"{CREATE} --workspace reserch", "Did you mean 'research'?"),
    ],
)
async def test_invalid_order_is_rejected_before_the_prompt(run, line, message):
    (error,) = (await run(line, stdin="y\n", exit_code=1)).stderr.splitlines()
    assert message in error


async def test_lost_response_error_gives_the_idempotency_key(run, live_gateway):
    await run(f"{CREATE} --yes")
    live_gateway.responses_to_drop = 3
    option = re.search(r"--idempotency-key \w+", (await run(f"{ADD} --yes", exit_code=3)).stderr)[0]
    retry_result = await run(f"{ADD} {option}")
    assert "already bought" in retry_result.stderr
    assert "Buy it" not in retry_result.stderr
    assert sorted(reservation["units"] for reservation in await list_reservations(run)) == [50, 100]


async def test_endpoint_is_deleted_only_after_its_reservations_expire(run, live_gateway):
    await run(f"{CREATE} --yes")
    assert re.search(
        r"llama +reserved +llama-4 +research +50 +- +240,000", (await run("endpoints list")).stdout
    )
    assert "HTTP 409" in (await run("endpoints delete llama", exit_code=1)).stderr

    live_gateway.clock.advance(90 * DAY)
    assert "expired" in (await run("endpoints show llama")).stdout
    await run("endpoints delete llama")
    await run("endpoints show llama", exit_code=1)
    assert "llama" in (await run("reservations list --status expired")).stdout


async def test_conflicting_order_is_rejected_before_the_prompt(run):
    await run(f"{CREATE} --yes")
    renew = f"reservations renew {(await list_reservations(run))[0]['id']}"
    await run(f"{renew} --yes")
    for line, message in [(CREATE, "already has an endpoint"), (renew, "already renewed")]:
        (error,) = (await run(line, stdin="y\n", exit_code=1)).stderr.splitlines()
        assert message in error


async def test_price_change_during_the_prompt_buys_nothing(run, live_gateway, monkeypatch):
    def confirm_after_price_change(*args, **options):
        live_gateway.prices[1] += Decimal(1)
        return True

    await run(f"{CREATE} --yes")
    before = await list_reservations(run)
    monkeypatch.setattr(click, "confirm", confirm_after_price_change)
    renew = f"reservations renew {before[0]['id']} --months 1"
    for line in (ADD, renew, "endpoints create more --model llama-4 --units 50 --months 1"):
        assert f"now costs {live_gateway.prices[1] + 1}" in (await run(line, exit_code=1)).stderr
    assert await list_reservations(run) == before
