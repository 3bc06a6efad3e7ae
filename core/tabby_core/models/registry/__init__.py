"""The set of models that a server has: which one a request reaches, and when each loads and unloads."""
