"""Plants as equations: System, integrators, linearization, LQR and sampled-loop stability."""
