"""Seeds for the property tests: a fixed few in `make test`, and fresh ones for a while in `make fuzz`."""

import itertools
import os
import secrets
import time

import numpy as np
import pytest


@pytest.fixture
def check_property(request):
    """Return a function that calls `check(random)` with one generator per seed.

    The seeds are range(example_count). With FUZZ_SECONDS set, the selected tests divide that time equally,
    and count up from a fresh seed. FUZZ_SEED sets the first seed, which reproduces a failure.
    """

    def run_examples(check, example_count):
        duration = float(os.environ.get("FUZZ_SECONDS", 0)) / len(request.session.items)
        first_seed = int(os.environ.get("FUZZ_SEED", secrets.randbits(48) if duration else 0))
        deadline = time.monotonic() + duration
        results = []
        for seed in itertools.count(first_seed):
            if len(results) >= example_count and time.monotonic() > deadline:
                break
            try:
                results.append(check(np.random.default_rng(seed)))
            except Exception as error:
                error.add_note(f"Reproduce with FUZZ_SEED={seed}")
                raise
        print(f"\n{request.node.name}: {len(results)} examples from seed {first_seed}")
        return results

    return run_examples
