"""The run directory and its files."""

import csv
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ctrl_rl.config.reading import Settings, build_stored_config, dump_settings, flatten, read_stored_config
from ctrl_rl.config.workflows import SolveConfig, TrainConfig
from ctrl_rl.deploy.controller import FILE_NAME, Controller
from ctrl_rl.errors import InputError, check_format, prefix_errors
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs import files
from ctrl_rl.runs.outputs import check_replaceable, write_output
from ctrl_rl.runs.relocation import relocate_path, relocate_settings

CODE_FORMAT_VERSION = 2
CHECKPOINT_FORMAT_VERSION = 2
"""Format 1 has other keys for some tensors. Each module migrates its own keys when it loads them."""

Arrays = dict[str, NDArray[Any]]


class Run:
    """A run directory. It can be passed wherever a path is expected.

    Args:
        path: The directory, which need not exist yet.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = expand_path(path)
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.csv"
        self.summary_file = self.path / "summary.json"
        self.controller_file = self.path / FILE_NAME
        self.report_file = self.path / "report.html"
        self.checkpoint_file = self.path / "checkpoint" / "state.safetensors"
        self.code_file = self.path / "checkpoint" / "code.json"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def begun(self) -> bool:
        """Whether config.yaml exists."""
        return self.config_file.exists()

    @property
    def finished(self) -> bool:
        """Whether summary.json exists, which is written last."""
        return self.summary_file.exists()

    @property
    def stored_settings(self) -> Settings:
        """The content of config.yaml by dotted key. Paths follow their files if the project has moved."""
        self.check_begun()
        stored = flatten(read_stored_config(self.config_file))
        return relocate_settings(stored, self.path, self._get_original_directory())

    @property
    def config(self) -> TrainConfig | SolveConfig:
        """The run's settings as attributes. One that config.yaml lacks has its general default."""
        settings = self.stored_settings
        with prefix_errors(self.config_file):
            return build_stored_config(settings)

    @property
    def settings(self) -> Settings:
        """Every setting of `config`, by dotted key."""
        return dump_settings(self.config)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json: the saved controller's score, timings and provenance."""
        return files.read_json(self.summary_file)

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.csv, without their empty cells. A truncated file is an InputError."""
        # These come first, since a running process writes metrics.csv before them.
        final_step = self.summary.get("steps", 0) if self.finished else None
        min_row_count = self._count_checkpoint_rows()
        try:
            text = self.metrics_file.read_text("utf-8-sig")
            reader = csv.DictReader(text.splitlines())
            rows = [{name: float(cell) for name, cell in row.items() if cell} for row in reader]
        except (TypeError, ValueError, csv.Error) as error:
            raise InputError(f"{self.metrics_file} is corrupt: {error}") from None
        is_complete = text.endswith("\n") and len(rows) >= max(1, min_row_count)
        if is_complete and final_step is not None and "eval_return" in (reader.fieldnames or ()):
            is_complete = "eval_return" in rows[-1] and rows[-1].get("step", 0) >= final_step
        if not is_complete:
            raise InputError(f"{self.metrics_file} is truncated: it lacks rows that the run wrote.")
        return rows

    @property
    def controller(self) -> Controller:
        """The saved controller, loaded from controller.onnx."""
        return Controller.load(self.path)

    def read_code_record(self) -> dict[str, Any]:
        """Return code.json: the identity of the run's code, its settings, and the directory it began in."""
        return files.read_json(self.code_file, CODE_FORMAT_VERSION)

    def write_code_record(self, record: files.Row) -> None:
        """Replace code.json by `record`."""
        self.code_file.parent.mkdir(exist_ok=True)
        files.write_json(self.code_file, record, CODE_FORMAT_VERSION)

    def locate_file(self, path: Path) -> Path:
        """Return where the file that the run used at `path` is now, if the project was moved or copied."""
        return relocate_path(path, self.path, self._get_original_directory())

    def check_begun(self) -> None:
        """Raise InputError unless the directory holds a run."""
        if not self.begun:
            raise InputError(f"{self.path} holds no run: it has no config.yaml.")

    @contextmanager
    def lock_unoccupied(self) -> Iterator[None]:
        """Lock the directory for a new run, and raise InputError if it holds a run or is in use."""
        self.check_unoccupied()
        with files.lock_directory(self.path):
            self.check_unoccupied()  # Another process may have finished a run before the lock was taken.
            yield

    def check_unoccupied(self) -> None:
        """Raise InputError if the directory has a file that a new run would replace."""
        outputs = (
            self.config_file,
            self.metrics_file,
            self.summary_file,
            self.controller_file,
            self.report_file,
        )
        if present := [file.name for file in (*outputs, self.checkpoint_file) if os.path.lexists(file)]:
            raise InputError(
                f"{self.path} already holds a run, or is in use ({present[0]}). Choose another directory, or "
                "continue that run with `ctrl-rl resume`."
            )
        check_replaceable([self.code_file], self._is_run_output)

    def check_outputs(self) -> None:
        """Raise InputError if continuing the run would replace a foreign or edited file."""
        check_replaceable([self.metrics_file, self.controller_file], self._is_run_output)

    def write_metrics(self, rows: Sequence[files.Row]) -> None:
        """Replace metrics.csv by `rows`, unless the user has edited it."""
        write_output(self.metrics_file, files.format_csv(rows), self._is_run_output)

    def write_controller(self, onnx_model: bytes) -> None:
        """Replace controller.onnx by the serialized `onnx_model`, unless the user has edited it."""
        write_output(self.controller_file, onnx_model, self._is_run_output)

    def _is_run_output(self, path: Path) -> bool:
        """Recognize a file that has no recorded hash by a mark that ctrl_rl puts in it."""
        content = path.read_bytes()
        if path == self.metrics_file:
            return content.startswith(b"step,")
        if path == self.code_file:
            return b'"extra_losses"' in content or b'"identities"' in content
        return b"ctrl_rl.format_version" in content

    def _get_original_directory(self) -> Path | None:
        directory = self.read_code_record().get("run_directory") if self.code_file.exists() else None
        return None if directory is None else Path(directory)

    def _count_checkpoint_rows(self) -> int:
        """Return how many rows of metrics the checkpoint holds. `load_checkpoint` reports a corrupt one."""
        with (
            suppress(OSError, SafetensorError, KeyError, TypeError, ValueError),
            safe_open(self.checkpoint_file, "numpy") as stored,
        ):
            return len(json.loads(stored.metadata()["record"])["rows"])
        return 0

    def save_checkpoint(self, arrays: Arrays, record: dict[str, Any]) -> None:
        """Replace the checkpoint atomically.

        Args:
            arrays: The tensors by name, in any memory layout.
            record: JSON-serializable state, stored in the file's metadata.
        """
        metadata = {"format_version": str(CHECKPOINT_FORMAT_VERSION), "record": json.dumps(record)}
        self.checkpoint_file.parent.mkdir(exist_ok=True)
        # A process that was killed while it wrote format 1 left safetensors' temporary file here.
        for temporary_file in self.checkpoint_file.parent.glob(".tmp??????"):
            temporary_file.unlink()
        # safetensors copies each array's buffer and ignores its strides.
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        with files.replace_atomically(self.checkpoint_file) as temporary_path:
            try:
                save_file(contiguous, temporary_path, metadata)
            except SafetensorError as error:
                raise OSError(f"Cannot write {self.checkpoint_file}: {error}") from error

    def load_checkpoint(self) -> tuple[Arrays, dict[str, Any]]:
        """Load a checkpoint of any format up to `CHECKPOINT_FORMAT_VERSION`.

        Returns:
            The `arrays` and the `record` that were saved. The arrays are memory-mapped, so that a replay
            buffer is not in memory twice. Copy those that are kept.

        Raises:
            InputError: The file is corrupt, foreign or of a later format.
        """
        try:
            with safe_open(self.checkpoint_file, "pt") as stored:
                metadata = stored.metadata() or {}
                check_format(self.checkpoint_file, metadata.get("format_version"), CHECKPOINT_FORMAT_VERSION)
                if "record" not in metadata:
                    raise InputError(f"{self.checkpoint_file} was not written by ctrl_rl: it has no record.")
                names = stored.keys()
                arrays = {name: stored.get_tensor(name).numpy() for name in names}
                return arrays, json.loads(metadata["record"])
        except (SafetensorError, json.JSONDecodeError) as error:
            raise InputError(f"{self.checkpoint_file} is corrupt: {error}") from None
