"""Algorithms that learn from their latest rollout."""
