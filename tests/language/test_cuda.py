"""A language model on a GPU gives the answers of the CPU. Skipped without one."""

import copy

import numpy as np
import pytest
import torch

import leverage as lv
from tests.language import cases
from tests.language.cases import assert_close
from tests.language.test_gradients import MODULES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

FORGET, RETAIN = cases.pairs(3), cases.pairs(5, seed=1)


def both(module):
    return [
        lv.from_language_model(copy.deepcopy(module).to(device), cases.tokenizer(), batch_tokens=40)
        for device in ("cpu", "cuda")
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODULES)
def test_losses_and_gradients(name, dtype):
    wanted, found = both(MODULES[name]().to(dtype))
    tolerance = max(30 * torch.finfo(dtype).eps, 1e-5)
    assert_close(found.loss(RETAIN), wanted.loss(RETAIN), tolerance)
    assert_close(found.gradients(RETAIN), wanted.gradients(RETAIN), tolerance)
    assert (found._prefix is None) == (wanted._prefix is None)


@pytest.mark.parametrize("method", [lv.GradDiff(2.0), lv.NPO(2.0), lv.SimNPO(2.0)], ids=repr)
def test_training_and_scores(method):
    wanted, found = (
        model.fine_tune(FORGET + RETAIN, epochs=2, lr=0.02).unlearn(
            method, FORGET, RETAIN, epochs=2, lr=0.01
        )
        for model in both(MODULES["gpt2"]())
    )
    assert_close(found.scores(FORGET, RETAIN).K, wanted.scores(FORGET, RETAIN).K, 1e-9)
    assert_close(found.with_state(wanted.state_dict()).loss(FORGET), found.loss(FORGET), 1e-9)


def test_bfloat16_trains_nearly_as_float32_does():
    wanted, found = both(MODULES["top block"]().float())
    full = wanted.fine_tune(RETAIN, epochs=3, lr=0.02).loss(RETAIN).sum()
    reduced = found.fine_tune(RETAIN, epochs=3, lr=0.02, bfloat16=True).loss(RETAIN).sum()
    assert 0 < np.abs(full - reduced) < 0.1 * (wanted.loss(RETAIN).sum() - full)
