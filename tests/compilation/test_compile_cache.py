"""Compilation caches that are corrupt, stale or writable by other users."""

import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ctrl_rl.compilation.compiled_step import CompiledStep, has_compiler
from ctrl_rl.compilation.inductor_cache import build_with_cache
from ctrl_rl.private_directories import make_private_directory
from fixtures import make_trainer, run_training_steps, same_weights

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
OTHER_USER_ID = 54321


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user_cache"))
    (tmp_path / "cache").mkdir(0o700)
    return tmp_path / "cache"


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_one_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def load_fake_library():
    """Like Inductor, build the file only if it is missing. Return its path and whether it was built."""
    path = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]) / "kernel.so"
    is_missing = not path.exists()
    if is_missing:
        path.write_bytes(b"machine code")
    return path, is_missing


@pytest.mark.parametrize("corrupt", [truncate_file, flip_one_bit])
def test_a_corrupt_library_is_rebuilt_once(corrupt, cache_root):
    path, _ = build_with_cache(load_fake_library, "graph")
    assert build_with_cache(load_fake_library, "graph") == (path, False)
    corrupt(path)
    assert build_with_cache(load_fake_library, "graph") == (path, True)
    assert build_with_cache(load_fake_library, "graph") == (path, False)
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(cache_root)


def test_the_output_of_an_interrupted_build_is_discarded_without_a_retry(cache_root):
    def build_until_interrupted():
        load_fake_library()
        raise RuntimeError from subprocess.CalledProcessError(-signal.SIGINT, "c++")

    with pytest.raises(RuntimeError):
        build_with_cache(build_until_interrupted, "graph")
    assert build_with_cache(load_fake_library, "graph")[1]


def test_a_failed_build_is_retried_with_empty_caches(cache_root):
    from torch._inductor import codecache

    header = make_private_directory(cache_root / "precompiled_headers") / "prefix.h.gch"
    header.touch()

    def build():
        if any(Path(codecache._HEADER_DIR).glob("*.gch")):
            raise RuntimeError("invalid precompiled header")
        return "library"

    assert build_with_cache(build, "graph") == "library"
    assert not header.exists()


@pytest.mark.parametrize("exposure", ["mode", "sticky", "parent", "owner", "group"])
def test_a_cache_that_another_user_can_write_is_not_used(exposure, cache_root, monkeypatch, caplog):
    if exposure in ("owner", "group") and os.geteuid():
        pytest.skip("chown needs root")
    root = cache_root / "inner"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(root))
    assert build_with_cache(load_fake_library, "graph")[0].is_relative_to(root)
    modes = {"mode": 0o777, "sticky": 0o1777, "group": 0o770}
    root.chmod(modes.get(exposure, 0o700))
    cache_root.chmod(0o777 if exposure == "parent" else 0o700)
    os.chown(root, OTHER_USER_ID if exposure == "owner" else -1, OTHER_USER_ID if exposure == "group" else -1)
    path, was_built = build_with_cache(load_fake_library, "graph")
    assert was_built
    assert path.is_relative_to(os.environ["XDG_CACHE_HOME"])
    assert "another user can write" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not has_compiler(), reason="no C++ compiler")
def test_a_new_process_rebuilds_a_truncated_inductor_library(cache_root, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")  # slower for a single graph
    script = (
        "import torch; from ctrl_rl.compilation.compiled_step import CompiledStep;"
        "step = CompiledStep(lambda x: 3 * x + 1, torch.nn.Module());"
        "print(step(torch.ones(2)).tolist(), step.is_compiled)"
    )
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[4.0, 4.0] True\n"
        libraries = list(cache_root.rglob("*.so"))
        assert libraries
        for library in libraries:
            os.truncate(library, 8192)


def test_training_continues_eagerly_if_compilation_fails(cache_root, monkeypatch, caplog):
    def fail_to_compile(*args, **kwargs):
        raise RuntimeError("internal compiler error")

    monkeypatch.setattr("torch._inductor.standalone_compile", fail_to_compile)
    monkeypatch.setattr("ctrl_rl.compilation.compiled_step._compiled_graphs", {})
    monkeypatch.setattr("ctrl_rl.workflows.machine.has_compiler", lambda: True)
    settings = {"steps": 256, "method": "plain", "device": "cpu"}
    agent = run_training_steps(make_trainer("pendulum", compile=True, **settings))
    assert same_weights(agent, run_training_steps(make_trainer("pendulum", compile=False, **settings)))
    assert "PPO.actor_step runs uncompiled, and slower, because compilation failed: internal" in caplog.text


def test_an_interrupted_compiler_is_not_mistaken_for_a_failed_one(cache_root, monkeypatch):
    def interrupt_compiler(*args, **kwargs):
        raise RuntimeError("stopped") from subprocess.CalledProcessError(-signal.SIGTERM, "c++")

    monkeypatch.setattr("torch._inductor.standalone_compile", interrupt_compiler)
    with pytest.raises(RuntimeError, match="stopped"):
        CompiledStep(lambda x: x.cosh(), torch.nn.Module())(torch.ones(7))


@pytest.fixture
def run_numba_kernel(cache_root, tmp_path, monkeypatch):
    """Return a function that imports a kernel afresh, and gives its result and whether it was cached."""
    import ctrl_rl
    from ctrl_rl import jit

    (tmp_path / "sample_constants.py").write_text("FACTOR = 2\n")
    (tmp_path / "sample_kernel.py").write_text(
        "from ctrl_rl.jit import compiled\n"
        "from ctrl_rl.sample_constants import FACTOR\n"
        "@compiled\n"
        "def scale(x): return FACTOR * x\n"
    )
    monkeypatch.setattr(ctrl_rl, "__path__", [*ctrl_rl.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_kernel():
        importlib.invalidate_caches()
        jit._read_source.cache_clear()
        kernel = importlib.import_module("ctrl_rl.sample_kernel").scale
        result = kernel(1.5)
        for name in ("sample_kernel", "sample_constants"):
            del sys.modules[f"ctrl_rl.{name}"]
            delattr(ctrl_rl, name)
        return result, bool(kernel.stats.cache_hits)

    return run_kernel


@pytest.mark.parametrize("corrupt", [truncate_file, flip_one_bit, lambda path: path.parent.chmod(0o777)])
def test_numba_recompiles_a_corrupt_or_exposed_kernel(corrupt, run_numba_kernel, cache_root):
    assert [run_numba_kernel() for _ in range(2)] == [(3, False), (3, True)]
    [path] = cache_root.iterdir()
    corrupt(path)
    assert [run_numba_kernel() for _ in range(2)] == [(3, False), (3, True)]


def test_numba_recompiles_after_an_imported_constant_changes(run_numba_kernel, tmp_path):
    assert run_numba_kernel() == (3, False)
    (tmp_path / "sample_constants.py").write_text("FACTOR = 4\n")
    assert run_numba_kernel() == (6, False)
