"""The ASGI adapter: the middleware, request bodies, the lifespan, and the wrapped app as an upstream."""
