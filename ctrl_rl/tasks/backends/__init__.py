"""Simulators. Each one only steps, resets and exposes its state."""
