"""Learning a Lyapunov function, and a policy with it, whose proven region is large."""
