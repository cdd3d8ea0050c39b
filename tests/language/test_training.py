"""Training against plain Adam on each method's objective, written out."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

import leverage as lv
from leverage.adapters.language import training
from leverage.adapters.language.examples import Example
from tests.language import cases
from tests.language.cases import assert_close

FORGET, RETAIN = cases.pairs(3), cases.pairs(5, seed=1)
T = torch.tensor([len(answer.split()) + 1 for _, answer in FORGET])


@dataclass(frozen=True)
class Fading(lv.Reweighting):
    def weight(self, loss, rows):
        return 1 / loss


def losses(module, pairs):
    return torch.stack([cases.loss(module, pair) for pair in pairs])


def adam(module, objective):
    """Three steps: one to reach the rate of 0.02, and then its fall."""
    optimiser = torch.optim.Adam(cases.trainable(module))
    for rate in (0.02, 0.02 * 2 / 3, 0.02 / 3):
        optimiser.zero_grad()
        objective().backward()
        torch.nn.utils.clip_grad_norm_(cases.trainable(module), 1.0)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
    return flat(cases.trainable(module))


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights]).numpy()


@pytest.mark.parametrize(
    ("method", "phi"),
    [
        (lv.GradDiff(2.0), lambda loss, _: -loss),
        (lv.GradDiff(2.0, weights=[0, 1, 3]), lambda loss, _: -loss * torch.tensor([0, 1, 3])),
        (lv.NPO(2.0, beta=0.5), lambda loss, start: 4 * softplus(-0.5 * (loss - start))),
        (lv.SimNPO(2.0, beta=0.5, gamma=3), lambda loss, _: 4 * softplus(-0.5 * (loss / T - 3))),
        (Fading(2.0), lambda loss, _: -loss.log()),
    ],
    ids=["GradDiff", "weighted", "NPO", "SimNPO", "own"],
)
def test_unlearning_descends_on_the_methods_objective(method, phi):
    module = cases.lora("gpt2")
    model = lv.from_language_model(module, cases.tokenizer(), batch_tokens=25)
    found = model.unlearn(method, FORGET, RETAIN, epochs=3, lr=0.02).state_dict()
    start = losses(module, FORGET).detach()

    def objective():
        return (losses(module, RETAIN).sum() + 2.0 * phi(losses(module, FORGET), start).sum()) / 8

    assert_close(flat(found.values()), adam(module, objective), 1e-9)


def test_fine_tuning_descends_on_the_mean_loss():
    module = cases.lora("gpt2", layers_to_transform=[1], target_modules=["c_attn"])
    model = lv.from_language_model(module, cases.tokenizer(), batch_tokens=25)
    found = model.fine_tune(RETAIN, epochs=3, lr=0.02).state_dict()
    assert_close(flat(found.values()), adam(module, lambda: losses(module, RETAIN).mean()), 1e-9)


def test_an_epoch_visits_every_example_once():
    examples = [Example((0,) * size, 1) for size in range(2, 25)]
    parts = training.epoch(examples, 4, np.random.default_rng(0))
    assert sorted(np.concatenate(parts)) == list(range(23))
    assert max(map(len, parts)) == 4


def test_the_seed_alone_decides_a_run():
    model = lv.from_language_model(cases.lora(lora_dropout=0.5).train(), cases.tokenizer())
    first, again, other = (
        model.fine_tune(RETAIN, epochs=1, lr=0.02, batch_size=2, rng=rng).loss(RETAIN)
        for rng in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_bfloat16_trains_nearly_as_float32_does():
    model = lv.from_language_model(cases.lora().float(), cases.tokenizer())
    full, reduced = (
        model.fine_tune(RETAIN, epochs=3, lr=0.02, bfloat16=flag).loss(RETAIN).sum()
        for flag in (False, True)
    )
    assert 0 < abs(full - reduced) < 0.1 * (model.loss(RETAIN).sum() - full)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_the_callers_autocast_and_tf32_do_not_matter_and_are_kept(device):
    module, matmul = cases.lora().to(device, torch.float32), torch.backends.cuda.matmul

    def figures():
        model = lv.from_language_model(module, cases.tokenizer())
        tuned = model.fine_tune(RETAIN, epochs=2, lr=0.02, bfloat16=True)
        return tuned.gradients(FORGET)

    wanted = figures()
    with torch.autocast(device, torch.bfloat16):
        assert_close(figures(), wanted)
    with torch.backends.flags(fp32_precision="tf32"):
        assert_close(figures(), wanted)
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision != "tf32"
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(figures(), wanted)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_module_and_the_first_model_are_left_as_they_were_even_after_a_failure():
    module = cases.lora(layers_to_transform=[1], target_modules=["v_proj"]).float().train()
    saved = copy.deepcopy(module.state_dict())
    model = lv.from_language_model(module, cases.tokenizer())
    before = model.loss(FORGET)
    model.unlearn(lv.NPO(), FORGET, RETAIN, epochs=1, lr=0.1).scores(FORGET, RETAIN)
    with pytest.raises(ValueError, match=r"not finite at step 2\. Lower lr"):
        model.fine_tune(RETAIN, epochs=3, lr=1e30)
    np.testing.assert_array_equal(model.loss(FORGET), before)
    assert all(torch.equal(saved[name], now) for name, now in module.state_dict().items())
    assert all(p.grad is None for p in module.parameters())
    for part in module.modules():
        assert part.training
        assert not any([part._forward_hooks, part._forward_pre_hooks, "forward" in vars(part)])


def test_a_trained_state_loads_into_the_module():
    module = cases.lora()
    tuned = lv.from_language_model(module, cases.tokenizer()).fine_tune(RETAIN, epochs=1, lr=0.1)
    module.load_state_dict(tuned.state_dict(), strict=False)
    assert_close(tuned.loss(RETAIN), losses(module, RETAIN).detach().numpy())
