"""Routing decisions: from a path to a service, and from a service to its endpoints. No I/O."""
