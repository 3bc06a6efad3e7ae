"""Reads the fields that several protocols' requests share. Plugins import these from `tabby_core.api`."""
