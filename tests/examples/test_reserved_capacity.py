import re


async def test_reserved_request_count_follows_coverage_after_each_expiry(run_example):
    stdout = await run_example("reserved_capacity.py")

    # A unit is 100 tokens per minute, and a request uses 250 tokens.
    minutes = re.findall(r"(\S+): coverage (\d+), (\d+) requests reserved, \d+ overflowed \((\w+)\)", stdout)
    assert [(day, int(coverage), reason) for day, coverage, _, reason in minutes] == [
        ("2027-01-15", 150, "capacity"),
        ("2027-02-15", 50, "capacity"),
        ("2027-04-15", 0, "expired"),
    ]
    for (_, _, reserved_count, _), expected_count in zip(minutes, (60, 20, 0), strict=True):
        assert expected_count - 1 <= int(reserved_count) <= expected_count
    assert "Cannot delete yet" in stdout
