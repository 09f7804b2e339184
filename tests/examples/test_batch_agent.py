async def test_all_tasks_succeed_and_progress_bar_completes(run_example):
    stdout = await run_example("batch_agent.py")
    assert "The model is simulated" in stdout
    assert "500/500" in stdout
    assert "500 of 500 succeeded" in stdout


async def test_provider_receives_each_task_once(run_example, provider):
    stdout = await run_example("batch_agent.py", **provider.environment)
    assert (
        len({body["messages"][0]["content"] for body in provider.requests}) == len(provider.requests) == 500
    )
    assert "for 100,000 tokens" in stdout


async def test_invalid_api_key_fails_once_and_reports_the_status(run_example, provider):
    stderr = await run_example(
        "batch_agent.py", expect_failure=True, **provider.environment | {"PROVIDER_KEY": "sk-invalid"}
    )
    assert stderr.splitlines()[-1].startswith("1 failed")
    assert "401" in stderr


async def test_provider_url_without_api_key_is_rejected(run_example, provider):
    stderr = await run_example(
        "batch_agent.py", expect_failure=True, PROVIDER_URL=provider.environment["PROVIDER_URL"]
    )
    assert stderr.startswith("Set both PROVIDER_URL and PROVIDER_KEY")
