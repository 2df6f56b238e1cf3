"""Commands: per-env goals that are sampled at each reset, or more often, and appended to the observation."""

from abc import ABC, abstractmethod

from ctrl_rl.tasks.env_batch import BatchArray, EnvBatch


class CommandSampler(ABC):
    """The distribution of a task's commands.

    Attributes:
        size: Number of entries of a command.
        mean_hold_steps: The mean number of steps after which a command is sampled again within an episode.
            None holds it for the whole episode.
        scale: A factor on each sampled command, for a curriculum.
    """

    size: int
    mean_hold_steps: float | None = None
    scale: float = 1.0

    @abstractmethod
    def sample(self, batch: EnvBatch, count: int) -> BatchArray:
        """Return `count` commands, shape (count, size).

        Args:
            batch: Its `sample_uniform` and `sample_normal` draw from the checkpointed random stream, in the
                array library of the backend.
            count: Number of commands.
        """
