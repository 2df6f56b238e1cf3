"""Enclosures of a tape's nodes over boxes."""
