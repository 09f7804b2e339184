import json


async def test_agent_finishes_after_429s_from_model_and_tools(run_example):
    stdout = await run_example("tool_agent.py")
    assert "The model is simulated" in stdout
    assert "POST /v1/chat/completions: attempt 1 got 429" in stdout
    assert "POST /mcp: attempt 1 got 429" in stdout
    assert stdout.endswith("Answer: 120 bolts; 75 nuts; 0 washers; 310 screws; 42 rivets; 8 pins\n")


async def test_provider_tool_calls_are_executed_and_results_returned(run_example, provider):
    functions = [
        {"name": "count_stock", "arguments": json.dumps({"part": part})} for part in ("pins", "cogs")
    ]
    tool_calls = [
        {"id": f"c{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    provider.queued_messages = [{"content": None, "tool_calls": tool_calls}]
    stdout = await run_example("tool_agent.py", **provider.environment)
    assert "simulated" not in stdout
    assert stdout.endswith(f"Answer: {provider.TEXT}\n")

    first_request, second_request = provider.requests
    assert [tool["function"]["name"] for tool in first_request["tools"]] == ["count_stock"]
    _, assistant_message, pins_result, cogs_result = second_request["messages"]
    assert assistant_message["tool_calls"] == tool_calls
    assert pins_result == {"role": "tool", "tool_call_id": "c0", "content": "8 pins"}
    assert cogs_result["content"].startswith("Unknown part")
