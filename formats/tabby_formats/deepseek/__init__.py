"""The formats of DeepSeek's models, one for each version."""
