"""Experiments and hyperparameter sweeps: many runs, and their statistics."""
