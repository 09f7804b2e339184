"""The standalone gateway, which wraps no app: every endpoint is an HTTP upstream."""
