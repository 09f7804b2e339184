"""LiteLLM's `custom_auth` hook, which supplies the API keys and their limits in process.

LiteLLM's stored keys need PostgreSQL. This hook uses the same limiter, without the database lookups.
"""

import json
import os

from litellm.proxy._types import UserAPIKeyAuth

LIMITS_BY_API_KEY = json.loads(os.environ["BENCHMARK_KEYS"])


async def authenticate_key(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, **LIMITS_BY_API_KEY[api_key])
