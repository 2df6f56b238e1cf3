"""Solvers that compute a Lyapunov function from a System's equations."""
