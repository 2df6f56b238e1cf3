"""A periodic Riccati Φ for a gait, from linear models that are fitted to rollouts."""
