"""The bundled plugins for routes, commands and search. Each is a package with its own entry point."""
