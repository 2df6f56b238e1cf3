"""Auxiliary losses of a critic, behind one protocol."""
