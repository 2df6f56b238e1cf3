"""The built-in tasks. Installed as `ctrl_envs`, and found through the `ctrl_rl.tasks` entry points."""
