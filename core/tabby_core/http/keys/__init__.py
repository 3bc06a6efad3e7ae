"""API keys: their file, and which requests each may make."""
