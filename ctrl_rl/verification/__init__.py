"""Proofs of regions of attraction: bounds on traced functions, and branch and bound over them."""
