"""The API methods of both clients, grouped by resource."""
