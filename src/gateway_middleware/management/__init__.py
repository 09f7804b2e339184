"""The management operations, independent of HTTP.

Each operation takes an `OperationContext` and wire types, checks the principal's permission, and returns a
wire type or raises `GatewayError`. An operation's docstring is its summary in the OpenAPI document.
"""
