"""The generated reference is complete and current."""

from types import SimpleNamespace

import pytest

import ctrl_rl
from ctrl_rl.config.reading import list_fields
from ctrl_rl.config.workflows import COMMAND_CONFIGS
from generate_reference import find_undocumented, generate_pages


@pytest.mark.parametrize("module", [ctrl_rl, ctrl_rl.tabular], ids=lambda module: module.__name__)
def test_every_public_object_and_argument_is_documented(module):
    assert find_undocumented(module) == []


@pytest.mark.parametrize("command", COMMAND_CONFIGS)
def test_every_setting_is_documented(command):
    fields = list_fields(COMMAND_CONFIGS[command])
    assert [key for key, field in fields.items() if not field.description] == []


def test_a_missing_docstring_and_a_missing_argument_are_found():
    def scale(value, factor):
        """Multiply.

        Args:
            value: A number.
        """

    module = SimpleNamespace(__all__=["scale", "shift"], scale=scale, shift=lambda: None)
    assert find_undocumented(module) == ["scale(factor)", "shift"]


def test_the_reference_matches_the_docstrings():
    outdated = [path.name for path, text in generate_pages().items() if path.read_text("utf-8") != text]
    assert not outdated, "Run `make reference`."
