"""C for a controller, generated from its ONNX graph, so that the forward pass is written once."""

import hashlib
import math
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import onnx
import onnxscript.optimizer
from emx_onnx_cgen import CodegenError, Compiler, ShapeInferenceError, UnsupportedOpError
from emx_onnx_cgen.compiler import CompilerOptions

from ctrl_rl.deploy.interface import Interface
from ctrl_rl.errors import InputError

DEFAULT_PREFIX = "controller"
MAX_PREFIX_LENGTH = 48
SYSTEM_HEADERS = re.compile(
    "assert|complex|ctype|endian|errno|features|fenv|float|inttypes|limits|locale|math|pthread|setjmp|signal|"
    "stdarg|stdatomic|stdbool|stddef|stdint|stdio|stdlib|string|strings|threads|time|unistd|wchar"
)
GRAPH_NAME = "run_graph"


class CCode(NamedTuple):
    """The text of a controller's two C files."""

    header: str
    source: str


def check_prefix(prefix: str) -> None:
    """Raise InputError unless `prefix` can name the C files and begin their identifiers."""
    if not (isinstance(prefix, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix)):
        raise InputError(f"prefix must be an ASCII letter and then letters, digits or _, got {prefix!r}.")
    if len(prefix) > MAX_PREFIX_LENGTH:
        raise InputError(f"prefix must have at most {MAX_PREFIX_LENGTH} characters, got {len(prefix)}.")
    if SYSTEM_HEADERS.fullmatch(prefix.lower()):
        raise InputError(f"prefix must not be {prefix!r}: {prefix}.h would shadow a header of the C library.")


def _specialize_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fix the batch size at one, fold shape arithmetic, and remove every name that a user chose."""
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    model.graph.ClearField("value_info")
    model = onnxscript.optimizer.optimize(model)
    graph = model.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)}
    names[""] = ""

    def rename_value(name: str) -> str:
        return str(names.setdefault(name, f"v{len(names)}"))

    tensors: list[Any] = [*graph.initializer, *graph.value_info]
    for tensor in tensors:
        tensor.name = rename_value(tensor.name)
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        node.input[:] = map(rename_value, node.input)
        node.output[:] = map(rename_value, node.output)
    model.ClearField("metadata_props")
    return model


def _generate_graph_code(model: onnx.ModelProto) -> str:
    # Thresholds of zero keep the temporaries on the stack and the weights in the source.
    options = CompilerOptions(model_name=GRAPH_NAME, large_temp_threshold_bytes=0, large_weight_threshold=0)
    try:
        text = Compiler(options).compile(_specialize_graph(model))
    except (CodegenError, ShapeInferenceError, UnsupportedOpError) as error:
        raise InputError(f"The controller has a part that cannot be written as C: {error}") from error
    # No weights are loaded from a file, and C++ has no forward declarations of constants.
    text = re.sub(rf"^_Bool {GRAPH_NAME}_load\(.*?^}}\n", "", text, flags=re.M | re.S)
    text = re.sub(r"^(?:extern|static) const [\w ]*\bweight\d\w*(?:\[\d+\])*;\n", "", text, flags=re.M)
    # Only the header's names have external linkage.
    text = re.sub(rf"^(const [\w ]*\bweight\d|void {GRAPH_NAME}\()", r"static \1", text, flags=re.M)
    return text.replace("[restrict ", "[GRAPH_RESTRICT ")


def _describe_observation(interface: Interface) -> Iterable[str]:
    if (layout := interface.robot or interface.legged) is not None:
        yield from (f"[{index}] {name}" for index, name in enumerate(layout.names))
        return
    start = 0
    for keys, shape in interface.observation:
        end = start + math.prod(shape)
        yield f"[{start}] to [{end - 1}] {'.'.join(keys) or 'the array'}, of shape {tuple(shape)}, by rows"
        start = end


def _escape_comment(text: str) -> str:
    """Replace every character that could end a C comment or a line, trigraphs included."""
    return re.sub(r"[^\w .,()\[\]=+<>-]", "_", text, flags=re.ASCII)


def _load_template(name: str, prefix: str) -> str:
    """Return a template with `prefix` in its identifiers. The templates are written with the default."""
    text = resources.files("ctrl_rl.deploy").joinpath(name).read_text("utf-8")
    replacements = {DEFAULT_PREFIX: prefix, DEFAULT_PREFIX.upper(): prefix.upper()}
    return re.sub(rf"\b({'|'.join(replacements)})(?=_|\.h)", lambda match: replacements[match[1]], text)


def generate_c(model: bytes, interface: Interface, prefix: str = DEFAULT_PREFIX) -> CCode:
    """Return the text of PREFIX.h and PREFIX.c, which compile as C99 and as C++17.

    Args:
        model: The contents of a controller.onnx.
        interface: Its interface.
        prefix: A name that `check_prefix` accepts.
    """
    loader = jinja2.FunctionLoader(lambda name: _load_template(name, prefix))
    templates = jinja2.Environment(loader=loader, keep_trailing_newline=True)
    templates.filters |= {
        "comment": _escape_comment,
        "array": lambda values: f"{{{', '.join(map(repr, values))}}}",
    }
    contents = {
        "interface": interface,
        "robot": interface.robot,
        "legged": interface.legged,
        "observation_lines": list(_describe_observation(interface)),
        # Two controllers with one prefix then conflict, where equal include guards would skip the second.
        "model_hash": hashlib.sha256(model).hexdigest()[:16].upper(),
        "graph": _generate_graph_code(onnx.load_from_string(model)),
    }
    return CCode(
        header=templates.get_template("controller.h.jinja").render(contents),
        source=templates.get_template("controller.c.jinja").render(contents),
    )
