"""Retries for httpx and httpx2 requests. Their interfaces are equal, so annotations name only httpx's.

`loop` runs one request's attempts under a `policy`. After a 429, requests wait in a `queue`, which releases
them as fast as its `estimator` expects the server to admit them.
"""
