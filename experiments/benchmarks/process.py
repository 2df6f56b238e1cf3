"""Timing in a new process, so that nothing is imported or compiled beforehand."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ctrl_rl.runs.provenance import get_child_environment

MAX_SAMPLING_SECONDS = 0.25
SAMPLING_INCREMENT_SECONDS = 0.02
MAX_ERROR_CHARACTERS = 3000


class ProcessProfile(NamedTuple):
    seconds: float
    first_output: float
    """Seconds until the first line of output."""
    peak_gb: float
    """The resident memory of the whole process tree, compilers included."""
    last_line: str


def profile_process(arguments, directory, cache_directory=None):
    """Run Python with `arguments` in `directory`. `cache_directory` takes all that compilers store."""
    environment = get_child_environment()
    if cache_directory:
        environment |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(cache_directory))
    has_exited = threading.Event()
    memory_samples = [0]
    start_time = time.perf_counter()
    process = psutil.Popen(
        [sys.executable, *arguments],
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    def sample_memory():
        while not has_exited.wait(
            min(MAX_SAMPLING_SECONDS, SAMPLING_INCREMENT_SECONDS * len(memory_samples))
        ):
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                memory_samples.append(sum(member.memory_info().rss for member in tree))

    threading.Thread(target=sample_memory).start()
    first_output_seconds = None
    lines = []
    for line in process.stdout:
        first_output_seconds = first_output_seconds or time.perf_counter() - start_time
        lines.append(line)
    exit_code = process.wait()
    has_exited.set()
    seconds = time.perf_counter() - start_time
    if exit_code:
        raise subprocess.SubprocessError(f"{arguments} failed:\n{''.join(lines)[-MAX_ERROR_CHARACTERS:]}")
    last_line = lines[-1] if lines else ""
    return ProcessProfile(seconds, first_output_seconds or seconds, max(memory_samples) / 1e9, last_line)


def call_in_subprocess(function, *arguments, cache_directory=None):
    """Return the dict that `function` returns in a new process and empty directory, with its peak memory."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function; "
        "print(json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    with tempfile.TemporaryDirectory() as directory:
        profile = profile_process(["-c", code, json.dumps(arguments)], Path(directory), cache_directory)
    row = json.loads(profile.last_line) | {"peak GB": round(profile.peak_gb, 2)}
    print(function.__name__, *arguments, row, flush=True)
    return row
