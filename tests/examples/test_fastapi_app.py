import re
import shutil


def parse_statuses(stdout):
    return " ".join(re.findall(r"^\w+: (\d{3}) ", stdout, re.MULTILINE))


async def test_plan_limits_apply_with_app_auth_and_cors(run_example):
    stdout = await run_example("try_fastapi_app.py")
    assert "The model is simulated" in stdout
    assert parse_statuses(stdout) == "200 200 200 429 200 200 200 200 401"
    assert "alice: 429 User 'alice' has used 3 of 3 requests" in stdout
    assert "A page at https://app.example.com can read this" in stdout
    assert "anonymous: 401 Please sign in." in stdout
    assert "/health is not limited: 200" in stdout


async def test_provider_usage_is_charged_and_denied_request_is_not_forwarded(run_example, provider):
    stdout = await run_example("try_fastapi_app.py", **provider.environment)
    assert f"bob: 200 {provider.TEXT} (requests remaining: 56, tokens remaining: 49200)" in stdout
    assert len(provider.requests) == 7


async def test_app_runs_unlimited_without_the_nine_added_lines(run_example, examples_directory, tmp_path):
    lines = (examples_directory / "fastapi_app.py").read_text().splitlines()
    original_lines = [line for line in lines if not line.endswith("# added")]
    assert len(lines) - len(original_lines) == 9
    assert not any("gateway" in line.lower() for line in original_lines)
    (tmp_path / "fastapi_app.py").write_text("\n".join(original_lines))
    for name in ("offline.py", "try_fastapi_app.py"):
        shutil.copy(examples_directory / name, tmp_path)
    assert parse_statuses(await run_example(tmp_path / "try_fastapi_app.py")) == "200 " * 8 + "401"
