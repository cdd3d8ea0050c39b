"""Losses and gradients against one plain pass an example."""

import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import leverage as lv
from leverage.adapters.language import gradients
from leverage.adapters.language.examples import Example, batches
from tests.language import cases
from tests.language.cases import assert_close

PAIRS = cases.pairs(7)


def tied_head():
    module = cases.base(tie_word_embeddings=True).double().requires_grad_(False)
    module.lm_head.requires_grad_(True)
    return module


MODULES = {
    "llama": cases.lora,
    "top block": lambda: cases.lora(layers_to_transform=[1], target_modules=["up_proj", "k_proj"]),
    "dropout": lambda: cases.lora(lora_dropout=0.5).train(),
    "dora": lambda: cases.lora(use_dora=True),
    "lora on the head": lambda: cases.lora(target_modules=["lm_head"]),
    "gpt2": lambda: cases.lora("gpt2", layers_to_transform=[1], target_modules=["c_attn"]),
    "capped logits": lambda: cases.lora("gemma2"),
    "every parameter": lambda: cases.base().double(),
    "tied head": tied_head,
}


@pytest.mark.parametrize("name", MODULES)
def test_losses_and_gradients_are_those_of_a_plain_pass(name):
    module = MODULES[name]()
    model = lv.from_language_model(module, cases.tokenizer(), batch_tokens=40)
    found = model.loss(PAIRS), model.gradients(PAIRS)
    for ours, wanted in zip(found, cases.dense(module, PAIRS), strict=True):
        assert_close(ours, wanted, 1e-12 if name == "gpt2" else 1e-5)
    assert list(model.tokens(PAIRS)) == [len(answer.split()) + 1 for _, answer in PAIRS]


def test_a_gradient_is_the_slope_of_the_loss():
    model = lv.from_language_model(cases.lora("gpt2"), cases.tokenizer())
    state = model.state_dict()
    step = {name: 1e-6 * torch.randn_like(weight) for name, weight in state.items()}
    up, down = ({k: state[k] + sign * step[k] for k in state} for sign in (1, -1))
    change = model.with_state(up).loss(PAIRS) - model.with_state(down).loss(PAIRS)
    flat = np.concatenate([part.flatten() for part in step.values()])
    assert_close(model.gradients(PAIRS) @ flat, change / 2, 1e-7)


def test_a_begin_mark_is_added_once_if_the_tokenizer_uses_one():
    module = cases.lora()
    wanted = [cases.loss(module, pair, [cases.BEGIN]).item() for pair in PAIRS]
    for prompt in ("Question: {question}\nAnswer: ", "<s> Question: {question}\nAnswer: "):
        model = lv.from_language_model(module, cases.tokenizer(begin=True), prompt=prompt)
        assert_close(model.loss(PAIRS), wanted)


@pytest.mark.parametrize(("memory", "passes"), [(2**20, 0), (0, 1)])
def test_frozen_blocks_run_once_an_example_while_memory_lasts(memory, passes):
    module, calls = MODULES["top block"](), []
    model = lv.from_language_model(module, cases.tokenizer(), memory=memory)
    first = model.loss(PAIRS)
    module.base_model.model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    np.testing.assert_array_equal(model.loss(PAIRS), first)
    assert len(calls) == passes


def test_gradients_past_the_memory_limit_go_to_disk_unchanged(monkeypatch):
    module, words = cases.lora(), cases.tokenizer()
    held = lv.from_language_model(module, words).gradients(PAIRS)
    small = lv.from_language_model(module, words, memory=held.nbytes - 1)
    spilled = small.gradients(PAIRS)
    assert (type(held), type(spilled)) == (np.ndarray, np.memmap)
    np.testing.assert_array_equal(spilled, held)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(OSError, match="Point TMPDIR at a larger disk"):
        small.gradients(PAIRS)


def test_inner_products_add_up_over_blocks_in_float64(monkeypatch):
    monkeypatch.setattr(gradients, "BLOCK", 1)
    rows = np.random.default_rng(0).normal(size=(5, 2500)).astype(np.float32)
    assert_close(gradients.inner_products(rows), rows.astype(float) @ rows.astype(float).T, 1e-14)


def test_batches_hold_every_example_once_within_the_budget():
    lengths = np.random.default_rng(0).integers(2, 40, 100)
    parts = list(batches([Example((0,) * size, 1) for size in lengths], 30))
    assert sorted(i for part in parts for i in part) == list(range(100))
    assert all(len(part) == 1 or len(part) * lengths[part].max() <= 30 for part in parts)
    assert len(parts) < 100


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    module = MODULES["top block"]()
    with mode():
        found = lv.from_language_model(module, cases.tokenizer()).gradients(PAIRS)
    assert_close(found, cases.dense(module, PAIRS)[1])


def test_a_pickle_holds_nothing_of_the_text_that_the_model_has_read():
    model = lv.from_language_model(MODULES["top block"](), cases.tokenizer())
    model.loss(PAIRS[:1])
    size, losses = len(pickle.dumps(model._prefix)), model.loss(PAIRS)
    copy = pickle.loads(pickle.dumps(model))
    assert len(model._prefix.states) > len(PAIRS) > len(copy._prefix.states) == 0
    assert len(pickle.dumps(model._prefix)) == pytest.approx(size, abs=200)
    assert_close(copy.loss(PAIRS), losses)
