"""Reading YAML, without the readings of YAML 1.1 that silently change what the author meant."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import IO, Any

import yaml

from ctrl_rl.errors import InputError

MAX_FILE_BYTES = 1_000_000
TAG_PREFIX = "tag:yaml.org,2002:"
NAME_KEYS = {
    "arm",
    "rival",
    "floor",
    "tasks",
    "description",
    "keyframe",
    "robot.keyframe",
    "robot.joints",
    "joints",
}
"""Their values are names, outside `options`. Like keys, they keep their spelling: 0.10 is not 0.1."""
OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[0_]*[1-7][0-7_]*[0-7]|[\d_]+:[\d:_.]+)")


def _count_expanded_nodes(node: Any, counts: dict[int, int]) -> int:
    if id(node) not in counts:
        children = (
            node if isinstance(node, tuple) else () if isinstance(node, yaml.ScalarNode) else node.value
        )
        counts[id(node)] = 1 + sum(_count_expanded_nodes(child, counts) for child in children)
    return counts[id(node)]


def _convert_to_text(node: yaml.Node) -> yaml.Node:
    """Return a scalar, or a sequence of them, with numbers, booleans and dates as they are spelled."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(
            node.tag, list(map(_convert_to_text, node.value)), node.start_mark, node.end_mark
        )
    if node.tag.removeprefix(TAG_PREFIX) in ("int", "float", "bool", "timestamp"):
        return yaml.ScalarNode(f"{TAG_PREFIX}str", node.value, node.start_mark, node.end_mark)
    return node


def _prepare_node(node: yaml.Node, has_names: bool = True) -> None:
    """Refuse repeated keys and ambiguous numbers, and mark keys and names as text."""
    if isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _prepare_node(child, has_names)
    elif isinstance(node, yaml.MappingNode):
        seen_keys: set[Hashable] = set()
        for index, (key, value) in enumerate(node.value):
            name = str(key.value)
            if name in seen_keys:  # PyYAML would keep the last, and drop a setting or a whole arm.
                raise yaml.MarkedYAMLError(problem=f"{name!r} is set twice", problem_mark=key.start_mark)
            seen_keys.add(name)
            child = _convert_to_text(value) if has_names and name in NAME_KEYS else value
            node.value[index] = _convert_to_text(key), child
            _prepare_node(child, has_names and not name.startswith("options"))
    elif node.tag != f"{TAG_PREFIX}str" and OCTAL_OR_BASE_60.fullmatch(node.value):
        raise yaml.MarkedYAMLError(
            problem=f"{node.value} is ambiguous: YAML reads a leading zero as base 8, and a colon as "
            "base 60. Write a plain decimal number, or put text in quotes",
            problem_mark=node.start_mark,
        )


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        if _count_expanded_nodes(node, {}) > MAX_FILE_BYTES:
            raise yaml.YAMLError(f"its aliases expand to over {MAX_FILE_BYTES:,} values")
        _prepare_node(node)
        return super().construct_document(node)


def parse_yaml(source: str | IO[bytes]) -> Any:
    """Parse one document. Raises `yaml.YAMLError` or ValueError."""
    return yaml.load(source, _Loader)


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a file that holds `key: value` lines."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes, and so no settings file.")
        with path.open("rb") as stream:
            content = parse_yaml(stream) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    except RecursionError:
        raise InputError(f"Cannot read {path}: it is nested too deeply, or contains itself.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return content
