"""The bundled tool formats. A format's module is a plugin with an entry point, and shows what its models write."""
