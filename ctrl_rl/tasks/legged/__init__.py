"""A legged robot's MJCF model as the task of following velocity commands."""
