"""The field types of settings, and the base class of each group."""

import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import to_jsonable_python


def _read_number(value: Any) -> Any:
    """Convert a string to a number if possible. YAML 1.1 and the shell both pass `1e6` as a string."""
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
    return value


def read_option(value: Any) -> Any:
    """Convert a value of the group `options`, which has no declared type.

    Args:
        value: Any JSON-serializable value.

    Returns:
        The value, with strings in exponent notation converted to floats, since YAML 1.1 does not parse them.
    """
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
        return float(value)
    to_jsonable_python(value)  # Raises if config.yaml cannot store the value.
    return [read_option(entry) for entry in value] if isinstance(value, list) else value


def _convert_to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def convert_to_list_or_dict(value: Any) -> Any:
    """Convert a scalar, array or tensor to a list.

    Args:
        value: Any value. A dict, list or tuple is returned unchanged.

    Returns:
        A dict, list or tuple.
    """
    if isinstance(value, dict):
        return value
    return _convert_to_list(value.tolist() if hasattr(value, "tolist") else value)


Number = Annotated[float, BeforeValidator(_read_number)]
Whole = Annotated[int, BeforeValidator(_read_number), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_read_number), Field(ge=1)]
Positive = Annotated[float, BeforeValidator(_read_number), Field(gt=0)]
Weight = Annotated[float, BeforeValidator(_read_number), Field(ge=0)]
Fraction = Annotated[Positive, Field(le=1)]
UnitInterval = Annotated[Weight, Field(le=1)]
Episodes = Annotated[Count, Field(le=1_000_000)]
Many = BeforeValidator(_convert_to_list)
Numbers = Annotated[tuple[Number, ...], BeforeValidator(convert_to_list_or_dict)]


class Section(BaseModel):
    """An immutable group of settings. The docstring of each attribute is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
