import functools
import gc
import os

import pytest
import torch
from hypothesis import settings
from torch.onnx._internal._lazy_import import onnxscript_apis

from ctrl_rl.runs.tracking import QUIET
from fixtures import quick_train

# Whatever the developer's own environment says, no test may reach a real W&B.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ |= QUIET | {"WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9"}
# Commands that tests start share the cores with other tests, and threads that spin would starve both.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # tracing makes millions of objects, and collecting would rescan them all
# Each export lists the same operators afresh, which is a third of a tiny run's time.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Shared, so tests must not change it."""
    directory = tmp_path_factory.mktemp("runs") / "mon dossier é"
    return quick_train("double-pendulum-recovery", directory)


@pytest.fixture
def short_verdict(monkeypatch):
    """For tests of what is done with a solution. Validating a barely trained one dominates their time."""
    monkeypatch.setattr("ctrl_rl.solvers.hjb.validation.MAX_STEPS", 50)
