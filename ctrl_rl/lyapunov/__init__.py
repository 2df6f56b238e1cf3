"""The protocol of Lyapunov functions, its sources, and the critics and rewards that are built on it."""
