import re


def parse_overflow_counts(stdout):
    matches = re.findall(r"(\d+) of (\d+) requests overflowed", stdout)
    return [(int(overflow_count), int(total)) for overflow_count, total in matches]


async def test_agent_proposes_reservation_on_overflow_without_buying(run_example):
    stdout = await run_example("capacity_agent.py")
    assert "The model is simulated" in stdout
    counts = parse_overflow_counts(stdout)
    assert [(count > 0, total) for count, total in counts] == [(False, 5), (False, 10), (True, 45)]
    assert re.findall(r"Proposal: add (\d+) units", stdout) == ["100"]
    assert "A 3-month term costs 15,300.00" in stdout
    assert "Nothing was bought" in stdout


async def test_accepted_proposal_matches_provider_usage_and_stops_overflow(run_example, provider):
    stdout = await run_example("capacity_agent.py", "--accept", **provider.environment)
    # 45 requests of 200 tokens plus a 20% margin, at 50 tokens per unit, in steps of 50.
    assert "10,800 tokens per minute, or 250 units" in stdout
    assert "Bought 200 units for 12,000.00" in stdout
    assert parse_overflow_counts(stdout)[2:] == [(33, 45), (0, 45)]
    assert len(provider.requests) == 105
