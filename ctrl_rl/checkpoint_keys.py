"""Loading checkpoints of format 1 into modules whose attributes have other names in format 2."""

from collections.abc import Mapping
from typing import Any

from torch import nn


class _KeyMigration:
    """A load_state_dict pre-hook. It holds no module, so it is copied and pickled with its owner."""

    def __init__(self, renamed: Mapping[str, str]) -> None:
        self.renamed = dict(renamed)

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for old_name, new_name in self.renamed.items():
            old_key = prefix + old_name
            for key in [key for key in state_dict if key == old_key or key.startswith(f"{old_key}.")]:
                state_dict[prefix + new_name + key.removeprefix(old_key)] = state_dict.pop(key)


def migrate_format1_keys(module: nn.Module, renamed: Mapping[str, str]) -> None:
    """Make `module.load_state_dict` accept the names that its attributes had in format 1.

    The names are relative to `module`, so a user's own attributes with the same names are not affected.

    Args:
        module: The owner of the attributes. Call this in its constructor.
        renamed: The present dotted name of each parameter, buffer or submodule, by its name in format 1.
    """
    module.register_load_state_dict_pre_hook(_KeyMigration(renamed))
