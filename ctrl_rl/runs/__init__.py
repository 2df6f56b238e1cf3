"""The run folder: checkpoints, metrics and reports."""
