"""Finds a model's files on disk or on the Hugging Face hub, and reads the small ones."""
