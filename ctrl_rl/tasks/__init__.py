"""The batched Task protocol and its simulators."""
