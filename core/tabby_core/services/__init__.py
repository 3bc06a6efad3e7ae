"""Implements `Services`, through which plugins and commands reach the server. Start with `server.py`."""
