"""Critics, behind one protocol."""
