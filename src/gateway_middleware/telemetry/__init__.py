"""The sinks of request events.

`metrics` aggregates events by service and endpoint, with no database. `usage` also aggregates them by
principal, and writes both to the SQL `history`. `prometheus` exports the aggregates of either.
`access_log` writes one line per request.
"""
