"""The opt-in log of each generation's exact prompt and raw output, which `tabby-core parse` can replay."""
