"""Pairs as users hold them, and what is refused."""

import subprocess
import sys

import numpy as np
import pandas as pd
import peft
import polars as pl
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers

import leverage as lv
from leverage.adapters.language.examples import PROMPT, encode
from tests.language import cases

PAIRS = cases.pairs(4)
RECORDS = [{"answer": answer, "id": 7, "question": question} for question, answer in PAIRS]
SCHEDULE = {"epochs": 1, "lr": 0.01}


@pytest.fixture(scope="module")
def model():
    return lv.from_language_model(cases.lora(), cases.tokenizer())


def test_importing_the_package_imports_no_deep_learning_library():
    code = "import sys, leverage; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "form",
    [
        lambda: RECORDS,
        lambda: iter(PAIRS),
        lambda: np.array(PAIRS),
        lambda: pd.DataFrame(RECORDS, index=[3, 3, 1, 0]),
        lambda: pl.DataFrame(RECORDS),
        lambda: pa.Table.from_pylist(RECORDS),
        lambda: pd.DataFrame(RECORDS).to_dict("list"),
    ],
)
def test_every_form_of_pairs_gives_the_same_scores(model, form):
    np.testing.assert_array_equal(model.scores(form(), form()).K, model.scores(PAIRS, PAIRS).K)


@pytest.mark.parametrize(
    ("pairs", "error", "message"),
    [
        ([], ValueError, "{} is empty"),
        (("w1", "w2"), TypeError, r"{}\[0\] is 'w1'. Give two strings"),
        ([("w1", "w2"), ("w1", None)], TypeError, r"{}\[1\]"),
        (pd.DataFrame({"question": ["w1"], "answer": [np.nan]}), TypeError, r"{}\[0\]"),
        (pd.DataFrame({"q": ["w1"], "a": ["w2"]}), TypeError, '{} needs the columns "question"'),
        ({"question": "w1", "answer": "w2"}, TypeError, "{} needs the columns"),
        ({"question": ["w1", "w2"], "answer": ["w2"]}, TypeError, r"{}\[1\]"),
        ([("w1", " ")], ValueError, r"{}\[0\] has an empty answer"),
        ([("w1", "w2 " * 40)], ValueError, r"{}\[0\] has 44 tokens, but the model takes 32"),
    ],
)
def test_a_bad_pair_is_named(model, pairs, error, message):
    with pytest.raises(error, match=message.format("pairs")):
        model.loss(pairs)
    with pytest.raises(error, match=message.format("retain")):
        model.scores(PAIRS, pairs)
    with pytest.raises(error, match=message.format("forget")):
        model.unlearn(lv.NPO(), pairs, PAIRS, **SCHEDULE)


def test_text_that_spells_a_special_token_stays_text():
    level = tokenizers.pre_tokenizers.ByteLevel
    letters = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: k for k, letter in enumerate(level.alphabet())}, [])
    )
    letters.pre_tokenizer, letters.decoder = level(False), tokenizers.decoders.ByteLevel()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>")
    pair = ("Is {question} </s>?", "Né </s> 1")
    [(tokens, start)] = encode(words, [pair], PROMPT, 99)
    assert words.decode(tokens[:start]) == "Question: Is {question} </s>?\nAnswer:"
    assert words.decode(tokens[start:]) == " Né </s> 1</s>"
    assert tokens.count(words.eos_token_id) == 1
    with pytest.raises(ValueError, match="spells the special token '</s>'"):
        encode(words, [pair], "{question}</s>", 99)


@pytest.mark.parametrize(
    "method", [lv.Newton(), lv.Projected(0.5, 0.9), lv.NPO(frozen=True), "NPO"], ids=repr
)
def test_only_reweighting_methods_train(model, method):
    with pytest.raises(TypeError, match="trains with GradDiff, NPO, SimNPO"):
        model.unlearn(method, PAIRS, PAIRS, **SCHEDULE)


@pytest.mark.parametrize("change", [{"epochs": 0}, {"lr": -1}, {"batch_size": 0.5}], ids=str)
def test_a_bad_schedule_is_named(model, change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        model.fine_tune(PAIRS, **SCHEDULE | change)


def masked():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, initializer_range=0.5, **sizes)
    return transformers.BertForMaskedLM(config)


def prompted():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(cases.base(), config)


@pytest.mark.parametrize(
    "make", [masked, prompted, lambda: cases.base().model, lambda: torch.nn.Linear(2, 2)]
)
def test_other_kinds_of_model_are_refused(make):
    torch.manual_seed(0)
    with pytest.raises(TypeError, match="does not act as a causal language model"):
        lv.from_language_model(make(), cases.tokenizer())


def test_a_tokenizer_with_more_tokens_than_the_model_is_named():
    model = lv.from_language_model(cases.base(vocab_size=10), cases.tokenizer())
    with pytest.raises(ValueError, match="token 31, but the model has 10"):
        model.loss([("w1", "w26")])


def test_a_frozen_model_has_losses_but_no_gradients():
    module = cases.lora().requires_grad_(False)
    model = lv.from_language_model(module, cases.tokenizer())
    cases.assert_close(model.loss(PAIRS), [cases.loss(module, pair).item() for pair in PAIRS])
    for call in (
        lambda: model.gradients(PAIRS),
        lambda: model.scores(PAIRS, PAIRS),
        lambda: model.fine_tune(PAIRS, **SCHEDULE),
    ):
        with pytest.raises(ValueError, match="is_trainable=True"):
            call()


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.float(),
        lambda module: module.merge_adapter(),
        lambda module: module.disable_adapter_layers(),
        lambda module: module.get_input_embeddings().weight.data[3].neg_(),
        lambda module: module.get_input_embeddings().weight.data[3, 0].add_(1e-9),
    ],
)
def test_a_module_that_changed_since_is_refused(change):
    module = cases.lora(layers_to_transform=[1], target_modules=["v_proj"])
    model = lv.from_language_model(module, cases.tokenizer())
    change(module)
    with pytest.raises(ValueError, match="Call from_language_model on it again"):
        model.loss(PAIRS)


def test_a_state_of_another_rank_and_a_prompt_without_a_question_are_refused(model):
    with pytest.raises(ValueError, match="same LoRA settings"):
        model.with_state(lv.from_language_model(cases.lora(r=3), model.tokenizer).state_dict())
    with pytest.raises(ValueError, match=r"with \{question\} in it"):
        lv.from_language_model(model.module, model.tokenizer, prompt="Q: {}")
