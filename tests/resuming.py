"""Stopping a run at its first checkpoint, and comparing the resumed run with an uninterrupted one."""

import pytest

import ctrl_rl
from ctrl_rl.workflows.trainer import Trainer
from fixtures import outcome, quick_train


def assert_resumes_exactly(task, directory, **settings):
    reference = quick_train(task, directory / "uninterrupted", **settings)
    save = Trainer.save

    def save_and_stop(trainer):
        save(trainer)
        raise ctrl_rl.Interrupted("stopped")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ctrl_rl.Interrupted):
        patch.setattr(Trainer, "save", save_and_stop)
        quick_train(task, directory / "interrupted", **settings)
    assert outcome(ctrl_rl.resume(directory / "interrupted", progress=False)) == outcome(reference)
