"""The errors that users see. The command line prints them without a traceback."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

USER_MODULE_PREFIX = "ctrl_rl_user_"
"""The prefix of the names of the modules that `file.py:name` is loaded as."""


class InputError(ValueError):
    """A setting, file, task or observation cannot be used."""


class TrainingError(RuntimeError):
    """A run cannot continue. Its last checkpoint is intact."""


class NotConverged(RuntimeError):
    """An iteration did not reach its tolerance, so it has no answer to give."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, which can be resumed.

    Args:
        message: What was saved, and how to resume.
        signal_number: The signal that was received.
    """

    def __init__(self, message: str, signal_number: int = 2) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and its chain of causes, ending with the root cause."""
    return [error, *(list_causes(error.__cause__) if error.__cause__ else ())]


def explain_error(error: Exception) -> str | None:
    """Return the message for users, with the frames of their own code. Return None for a bug in ctrl_rl."""
    frames = [
        (frame, line)
        for cause in list_causes(error)
        for frame, line in traceback.walk_tb(cause.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(USER_MODULE_PREFIX)
    ]
    if isinstance(error, InputError | TrainingError | OSError):
        message = str(error)
    elif isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        message = f"Memory ran out. {error}"
    elif frames:
        message = f"Your code raised {type(error).__name__}: {error}"
    else:
        return None
    return "".join([message, "\n", *traceback.StackSummary.extract(iter(frames)).format()]).rstrip()


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix the message of an InputError with `subject`, the file, arm or parameter that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `known` nearest to `word`, or an empty string."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def check_format(subject: object, version: object, max_version: int) -> None:
    """Raise InputError if a stored file has no format version, or one that a later release wrote.

    Args:
        subject: What the error calls the file.
        version: The version that the file states.
        max_version: The highest version that this release reads.
    """
    if not str(version).isdecimal():
        raise InputError(f"{subject} was not written by ctrl_rl: it has no format version.")
    if int(str(version)) > max_version:
        raise InputError(
            f"{subject} has format {version}; this ctrl_rl reads up to {max_version}. Upgrade ctrl_rl."
        )
