"""The parts of `make exp-speed`, and the trials of `make exp-race`."""
