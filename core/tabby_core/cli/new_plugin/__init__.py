"""Implements `tabby-core new-plugin`: writes a plugin's package, and can draft a tool format from a chat template."""
