"""Users' own MuJoCo models as tasks: holding a pose, under changes to the plant."""
