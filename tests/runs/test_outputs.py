from pathlib import Path

import pytest

from ctrl_rl import InputError
from ctrl_rl.runs.outputs import check_replaceable, remove_output, write_output
from ctrl_rl.runs.report import write_report
from ctrl_rl.runs.video import check_video_file


def test_an_output_is_replaced_until_it_is_edited(tmp_path):
    file = tmp_path / "data" / "table.csv"
    write_output(file, "first")
    write_output(file, "second")
    assert file.read_text() == "second"
    file.write_text("edited")
    with pytest.raises(InputError, match=r"table\.csv has been edited"):
        write_output(file, "third", recognize=lambda path: True)
    assert not remove_output(file)
    assert file.read_text() == "edited"
    file.unlink()
    write_output(file, "fourth")
    assert remove_output(file)
    assert not file.exists()


def test_each_foreign_path_is_named_and_nothing_is_written(tmp_path):
    (tmp_path / "file").write_text("the user's")
    (tmp_path / "directory").mkdir()
    (tmp_path / "link").symlink_to("missing")
    names = ["file", "new", "directory", "link", "file/child"]
    with pytest.raises(InputError, match=r"/file exists.*/directory exists.*/link is a.*/child cannot"):
        check_replaceable(tmp_path / name for name in names)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["directory", "file", "link"]


@pytest.mark.parametrize("failing_name", ["output.sha256", "output"])
def test_a_failure_at_either_rename_leaves_the_output_replaceable(failing_name, tmp_path, monkeypatch):
    file = tmp_path / "output"
    write_output(file, "first")
    replace = Path.replace

    def fail_to_replace(path, target):
        if target.name == failing_name:
            raise OSError("power failure")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        patch.setattr(Path, "replace", fail_to_replace)
        write_output(file, "second")
    assert file.read_text() == "first"
    write_output(file, "third")
    assert file.read_text() == "third"


def test_reports_and_videos_do_not_replace_foreign_files(tmp_path):
    for name in ("report.html", "video.gif"):
        (tmp_path / name).write_text("the user's")
    with pytest.raises(InputError, match="did not write it"):
        write_report(tmp_path / "report.html", "title", [], [])
    with pytest.raises(InputError, match="did not write it"):
        check_video_file(tmp_path / "video.gif")
