"""The HTTP server, which serves the plugins' routes: keys, bodies, errors and server-sent events."""
