"""Budgets, shadow limits, splits and queues run no code when they are disabled."""

import sys

from tests.admission.helpers import PRICE, make_overflow_options, make_request

FEATURE_FUNCTIONS = {
    "budget": "_build_budget_charges",
    "shadow limit": "find_exceeded_shadow_levels",
    "split": "WeightedRoundRobin.",
    "queue": "QueueRegistry.",
    "fair share": "FairShareTracker.",
    "queued admission": "QueuedAdmission.",
}


async def trace_features(gateway):
    """Return the features whose code runs for a served request and an overflowing one."""
    await make_request(gateway)
    function_names, previous_profiler = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: function_names.add(frame.f_code.co_qualname))
    try:
        assert [(await make_request(gateway, max_wait=0)).overflow for _ in range(2)][-1] == "capacity"
    finally:
        sys.setprofile(previous_profiler)
    return {
        feature
        for feature, prefix in FEATURE_FUNCTIONS.items()
        if any(name.startswith(prefix) for name in function_names)
    }


async def test_no_feature_code_runs_when_features_are_disabled(make_gateway):
    gateway = make_gateway({"default_user": {"qpm": 9, "tpm": 9000}}, **make_overflow_options(qpm=2))
    assert await trace_features(gateway) == set()


async def test_all_feature_code_runs_when_features_are_enabled(make_gateway, tmp_path):
    gateway = make_gateway(
        {"default_user": {"qpm": 9, "shadow": True}},
        route=["app", {"a": 1, "b": 1}],
        endpoints={"app": {"qpm": 2}, "a": {"price": PRICE, "budget": "9/day"}, "b": {}},
        max_wait=5,
        top_level={"storage": {"dir": str(tmp_path)}},
    )
    assert await trace_features(gateway) == set(FEATURE_FUNCTIONS)
    await gateway.app.gateway.close()
