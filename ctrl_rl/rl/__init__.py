"""Reinforcement learning: the Algorithm protocol, the training loop, and the built-in learners."""
