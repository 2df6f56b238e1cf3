"""Networks, normalization, distributions and optimizers."""
