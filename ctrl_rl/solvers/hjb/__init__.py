"""The Hamilton-Jacobi-Bellman residual."""
