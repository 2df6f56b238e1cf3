"""The settings of a run: one typed definition for flags, YAML files and keyword arguments."""
