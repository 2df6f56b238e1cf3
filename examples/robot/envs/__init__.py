"""Your own package of this name does not clash with the built-in tasks."""
