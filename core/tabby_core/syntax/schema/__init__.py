"""Reads JSON Schemas: which types they allow, and where a value does not fit them."""
