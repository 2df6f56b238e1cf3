"""certificate.json: a result, and the functions that it is about, so that it can be proven again."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from ctrl_rl.compilation.tracing.tape import Program, Tape
from ctrl_rl.errors import InputError
from ctrl_rl.runs import files
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.loop import TracedLoop

FILE_NAME = "certificate.json"
FORMAT_VERSION = 2
GEOMETRY_KEYS = {"low": "low", "high": "high", "center": "centre", "is_angle": "is_angle"}
"""The stored key of each array of a TracedLoop, by attribute name."""


class StoredCertificate(NamedTuple):
    """The contents of certificate.json. The defaults of the last three fields are those of format 1.

    Attributes:
        certificate: The result, with its traced loop.
        controller_sha256: The hash of the run's controller.onnx, or None if there is none.
        sources: Where to load the System and the policy from, for a certificate outside a run.
        is_trace_verified: False if the format 1 tracer recorded the closed loop, which may then differ from
            the function.
        revoked_level: The level that the certificate stated before a check revoked it, or 0.
    """

    certificate: Certificate
    controller_sha256: str | None
    sources: Mapping[str, str | None] = MappingProxyType({})
    is_trace_verified: bool = False
    revoked_level: float = 0.0

    @property
    def claimed_level(self) -> float:
        """The level that a check proves."""
        return max(self.certificate.level, self.revoked_level)

    def is_current(self, loop: TracedLoop) -> bool:
        """Return whether the stored result is this prover's, for the closed loop of `loop`."""
        return (
            self.is_trace_verified
            and not self.revoked_level
            and loop.has_same_dynamics(self.certificate.get_loop())
        )


def format_certificate(stored: StoredCertificate) -> str:
    """Return the text of certificate.json for `stored`."""
    loop = stored.certificate.get_loop()
    arrays = loop.tape.pack([loop.value, *loop.drift])._asdict()
    packed = save(arrays | {key: getattr(loop, name) for name, key in GEOMETRY_KEYS.items()})
    record = stored.certificate.to_dict() | {
        "controller_sha256": stored.controller_sha256,
        "sources": dict(stored.sources),
        "is_trace_verified": stored.is_trace_verified,
        "revoked_level": stored.revoked_level,
        "loop_sha256": hashlib.sha256(packed).hexdigest(),
        "loop": base64.b64encode(packed).decode(),
    }
    return files.format_json(record, FORMAT_VERSION)


def is_certificate(file: Path) -> bool:
    """Return whether `file` is a certificate that can be read."""
    try:
        read_certificate(file)
    except InputError:
        return False
    return True


def read_certificate(file: Path) -> StoredCertificate:
    """Read the certificate `file`, of any format. Nothing is proven again.

    Raises:
        InputError: The file is missing, corrupt or of a newer format.
    """
    if not file.is_file():
        raise InputError(f"There is no certificate at {file}. `ctrl-rl certify` writes one.")
    record = files.read_json(file, FORMAT_VERSION)
    try:
        packed = base64.b64decode(record["loop"])
        if hashlib.sha256(packed).hexdigest() != record["loop_sha256"]:
            raise ValueError("its functions do not match their hash")
        arrays = load(packed)
        tape = Tape(len(arrays["low"]))
        value, *drift = tape.replay(Program(*(arrays[name] for name in Program._fields)), tape.inputs)
        geometry = {name: np.array(arrays[key]) for name, key in GEOMETRY_KEYS.items()}
        loop = TracedLoop(tape, value, drift, **geometry)
        result = {field.name: record[field.name] for field in fields(Certificate) if field.name != "loop"}
        result |= {name: float(result[name]) for name in ("level", "volume")}
        return StoredCertificate(
            Certificate(**result, loop=loop),
            record["controller_sha256"],
            dict(record.get("sources", {})),
            bool(record.get("is_trace_verified")),
            float(record.get("revoked_level", 0)),
        )
    except (LookupError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"{file} is corrupt: {error!r}") from None
