"""Tiny random language models, and the slow, obvious way to their losses and gradients."""

import numpy as np
import peft
import tokenizers
import torch
import transformers

WORDS = ["<unk>", "<s>", "</s>", "Question:", "Answer:", *(f"w{k}" for k in range(27))]
BEGIN, END = 1, 2


def tokenizer(begin=False):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: k for k, word in enumerate(WORDS)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if begin:
        words.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", BEGIN)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>"
    )


def base(kind="llama", **changes):
    shared = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2}
    shared |= {"num_attention_heads": 2, "max_position_embeddings": 32, "initializer_range": 0.3}
    shared |= {"bos_token_id": BEGIN, "eos_token_id": END}
    own = {
        "llama": {"intermediate_size": 24},
        "gpt2": {},  # dropout, learned positions and a tied head
        "gemma2": {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
        | {"final_logit_softcapping": 2.0},
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shared | own[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def lora(kind="llama", **options):
    """In float64, with a random update in place of a trained one."""
    options = {"r": 2, "init_lora_weights": False, "fan_in_fan_out": kind == "gpt2"} | options
    return peft.get_peft_model(base(kind), peft.LoraConfig(**options)).double()


def pairs(n, seed=0):
    rng = np.random.default_rng(seed)
    return [
        tuple(" ".join(rng.choice(WORDS[5:], rng.integers(1, 7))) for _ in range(2))
        for _ in range(n)
    ]


def trainable(module):
    return [p for p in module.parameters() if p.requires_grad]


def loss(module, pair, opening=()):
    """One example, unpadded, through the whole model."""
    texts = f"Question: {pair[0]} Answer:", f"{pair[1]} </s>"
    asked, answer = ([WORDS.index(word) for word in text.split()] for text in texts)
    ids = [*opening, *asked, *answer]
    log_p = module.eval()(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    return -sum(log_p[t - 1, ids[t]] for t in range(len(ids) - len(answer), len(ids)))


def dense(module, examples):
    """Losses (n,) and gradients (n, d)."""
    values = [loss(module, pair) for pair in examples]
    rows = [torch.autograd.grad(value, trainable(module)) for value in values]
    flat = [torch.cat([part.flatten() for part in row]) for row in rows]
    return torch.stack(values).detach().numpy(), torch.stack(flat).numpy()


def assert_close(found, wanted, tolerance=1e-5):
    """Llama and Gemma normalise in float32 whatever their type, which sets the default."""
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
