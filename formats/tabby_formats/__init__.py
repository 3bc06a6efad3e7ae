"""The bundled tool formats. Each module is a plugin with its own entry point, and shows what its models write."""
