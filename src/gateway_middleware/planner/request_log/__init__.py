"""Parsing of exported request logs into a `Trace`."""

from gateway_middleware.planner.request_log.layout import Layout, TraceError
from gateway_middleware.planner.request_log.reader import TraceFile, read_trace

__all__ = ["Layout", "TraceError", "TraceFile", "read_trace"]
