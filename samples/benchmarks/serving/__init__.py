"""Measures the server from a client's side. See docs/server.md."""
