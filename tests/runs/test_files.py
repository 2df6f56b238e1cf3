import base64
import csv
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.config.reading import read_config_file
from ctrl_rl.runs import files
from ctrl_rl.runs.report import Curve, Plot, Table, write_report
from ctrl_rl.runs.run import Run

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    files.write(tmp_path / "a", "old")
    with pytest.raises(OSError, match="disk"), files.replace_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("half of the n")
        raise OSError("disk")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_names_stay_text_in_csv_and_numbers_stay_numbers(tmp_path):
    files.write_csv(tmp_path / "t.csv", [{"@name": "=1+1", "x": -2.5}, {"@name": 'a,"b"', "y": 1}])
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))
    assert rows == [["'@name", "x", "y"], ["'=1+1", "-2.5", ""], ['a,"b"', "", "1"]]


def test_names_stay_text_in_reports(tmp_path):
    name = r'"><b>x</b> $\nonsense$'
    plot = Plot(name, name, [Curve(name, [0, 1], [1, 2])])
    table = Table(name, [{name: name}], name)
    write_report(tmp_path / "report.html", name, [plot], [table])
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert page.count("&lt;b&gt;x") == 7
    assert "http" not in page
    assert b"<b>" not in base64.b64decode(re.search(r'base64,([^"]*)', page)[1])


def test_a_checkpoint_holds_the_same_values_for_any_memory_layout(tmp_path):
    values = np.arange(24.0).reshape(4, 6)
    arrays = {
        "transposed": values.T,
        "strided": values[::2, 1::2],
        "reversed": values[::-1],
        "broadcast": np.broadcast_to(values[0], (3, 6)),
        "scalar": np.array(3),
    }
    Run(tmp_path).save_checkpoint(arrays, {})
    for name, array in Run(tmp_path).load_checkpoint()[0].items():
        np.testing.assert_array_equal(array, arrays.pop(name), strict=True)
    assert not arrays


def test_a_checkpoint_follows_the_umask_and_removes_what_a_killed_write_left(tmp_path):
    run = Run(tmp_path)
    temporary_directory = tmp_path / "checkpoint" / ".state.safetensors.partial"
    temporary_directory.mkdir(parents=True)
    (temporary_directory / ".tmpA1b2C3").write_bytes(b"partial")
    (tmp_path / "checkpoint" / ".tmpD4e5F6").write_bytes(b"left by format 1")
    previous_umask = os.umask(0o027)
    try:
        run.save_checkpoint({"weights": np.ones(3)}, {})
    finally:
        os.umask(previous_umask)
    assert run.checkpoint_file.stat().st_mode & 0o777 == 0o640
    assert list(run.checkpoint_file.parent.iterdir()) == [run.checkpoint_file]


def iterate_truncations(file, stride):
    """Cut the file after each of its first and last lines, and at every `stride` bytes."""
    content = file.read_bytes()
    line_ends = [match.end() for match in re.finditer(b"\n", content[:-1])]
    line_ends = line_ends[:3] + line_ends[-20:]
    for length in {*line_ends, *range(1, len(content) - 2, stride)}:
        file.write_bytes(content[:length])
        yield length


@pytest.mark.parametrize("name", ["trained", "solved", "project/runs/ppo"])
def test_a_truncated_file_of_format_1_is_refused_by_name(name, tmp_path):
    run = Run(shutil.copytree(STORED / name, tmp_path / "run"))
    for _ in iterate_truncations(run.metrics_file, 37):
        with pytest.raises(InputError, match=r"metrics\.csv"):
            _ = run.metrics
    for _ in iterate_truncations(run.config_file, 97):
        with pytest.raises(InputError, match=r"config\.yaml"):
            _ = run.config
        with pytest.raises(InputError, match=r"config\.yaml"):
            read_config_file(run.config_file)


@pytest.mark.parametrize(
    ("file", "attribute"),
    [
        ("config.yaml", "config"),
        ("checkpoint/code.json", "config"),
        ("metrics.csv", "metrics"),
        ("summary.json", "summary"),
    ],
)
def test_a_truncated_file_is_refused_by_name(file, attribute, finished_run, tmp_path):
    run = Run(shutil.copytree(finished_run, tmp_path / "run"))
    for _ in iterate_truncations(run.path / file, 301):
        with pytest.raises(InputError, match=file):
            getattr(run, attribute)


@pytest.mark.parametrize(
    ("old", "new"), [("\nsteps: ", "\nsteps: 1"), ("seed: 0", "seed: 1"), ("clip: 0.2", "clip: 0.3")]
)
def test_resume_names_an_edited_setting(old, new, finished_run, tmp_path):
    sources = [finished_run, STORED / "project/runs/robot"]
    for index, source in enumerate(sources):
        run = Run(shutil.copytree(source, tmp_path / str(index)))
        run.config_file.write_text(run.config_file.read_text().replace("threads: 1", "threads: 2"))
        ctrl_rl.resume(run)
        run.config_file.write_text(run.config_file.read_text().replace(old, new))
        with pytest.raises(InputError, match=f"does not fit the run: .*{old.split(':')[0].strip()}.*edited"):
            ctrl_rl.resume(run)


def test_resume_keeps_an_edited_metrics_file(finished_run, tmp_path):
    run = Run(shutil.copytree(finished_run, tmp_path / "run"))
    run.summary_file.unlink()
    annotated = run.metrics_file.read_bytes() + b"my note\n"
    run.metrics_file.write_bytes(annotated)
    with pytest.raises(InputError, match=r"metrics\.csv has been edited"):
        ctrl_rl.resume(run)
    assert run.metrics_file.read_bytes() == annotated
