"""A task's own metrics over evaluation episodes."""

from ctrl_rl.tasks.env_batch import Flags
from ctrl_rl.tasks.transitions import Transitions


class EpisodeMonitor:
    """Accumulates metrics step by step. This base class has none."""

    def begin_episodes(self) -> None:
        """Start a new batch of episodes, whose metrics join those so far."""

    def record(self, step: Transitions, is_running: Flags) -> None:
        """Add one `step` of all envs. Only the rows where `is_running`, shape (num_envs,), count."""

    def summarize(self) -> dict[str, float]:
        """Return the metrics under their keys in summary.json."""
        return {}
