"""What determines a run's result, and whether it has changed."""
