"""The opt-in log of each generation's exact prompt and raw output, which `tabby-core parse` can replay.

`entries` has the shape of an entry, `files` writes and finds entries, and `replay` parses one again.
"""
