"""Tracing a function of the state to a tape of scalar operations."""
