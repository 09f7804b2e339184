"""The console's pages. Each handler takes the request and its path parameters, and returns a response."""
