"""Serving an admitted request: the attempt loop, HTTP upstreams and the response filters."""
