"""A Hugging Face causal language model, seen through the losses of its answers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leverage.adapters.language import gradients, training
from leverage.adapters.language.examples import (
    PROMPT,
    Example,
    answer_lengths,
    batches,
    encode,
    texts,
)
from leverage.adapters.language.forward import Prefix, agrees, evaluating, losses, pytorch
from leverage.adapters.language.scores import Scores
from leverage.data import checks
from leverage.linalg.arrays import Array
from leverage.methods.reweighting import Reweighting

PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of peft's `init_lora_weights` that leave the pretrained weights as they are."""


def _trainable(module: Any) -> dict[str, Any]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def _signature(module: Any) -> list[Any]:
    """Which parameters train, and a checksum of the bits of each of the others."""
    torch = pytorch()

    def checksum(p: Any) -> int:
        # Summed in 64 bits: a sum that wraps misses a doubled or a negated matrix.
        word = {1: torch.int8, 2: torch.int16}.get(p.element_size(), torch.int32)
        parts = p.detach().flatten().view(word).split(2**18 if p.is_cpu else 2**24)
        return int(sum(part.sum() for part in parts))

    return [(name, p.dtype, p.device, p.requires_grad or checksum(p))
            for name, p in module.named_parameters()]  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """A language model at fixed trainable parameters; see `from_language_model`.

    Training returns a new one. All share the module's frozen parameters, and borrow the module
    while they work, so use them from one thread at a time.
    """

    module: Any
    tokenizer: Any
    prompt: str
    batch_tokens: int
    memory: float
    _weights: Mapping[str, Any]
    _signature: list[Any]
    _prefix: Prefix | None

    @property
    def d(self) -> int:
        """The number of trainable parameters."""
        return sum(int(weight.numel()) for weight in self._weights.values())

    def __repr__(self) -> str:
        return f"LanguageModel({type(self.module).__name__}, {self.d:,} trainable parameters)"

    def state_dict(self) -> dict[str, Any]:
        """Copies of the trainable parameters, for `module.load_state_dict(..., strict=False)`."""
        return {name: weight.clone() for name, weight in self._weights.items()}

    def with_state(self, state: Mapping[str, Any]) -> "LanguageModel":
        """The model whose trainable parameters are these, as from `state_dict`."""
        for name in sorted({*state, *self._weights}):
            given, own = (
                tuple(s[name].shape) if name in s else None for s in (state, self._weights)
            )
            if given != own:
                raise ValueError(
                    f"state[{name!r}] has shape {given}, but the model needs {own}. Pass the "
                    "state_dict() of a model with the same LoRA settings."
                )
        weights = {name: state[name].detach().to(w, copy=True) for name, w in self._weights.items()}
        return replace(self, _weights=weights)

    def tokens(self, pairs: Any) -> Array:
        """T, the number of tokens in each answer with its end mark, of shape (n,)."""
        return answer_lengths(self._encode(pairs))

    def loss(self, pairs: Any) -> Array:
        """ℓ = −Σ log p(token) over each answer, in nats, of shape (n,)."""
        examples = self._encode(pairs)
        out = np.empty(len(examples))
        with self._active(), pytorch().no_grad():
            for part in batches(examples, self.batch_tokens):
                out[part] = _numpy(self._losses([examples[i] for i in part]))
        return _finite(out)

    def gradients(self, pairs: Any) -> Array:
        """∇ℓ of each answer, of shape (n, d), in the order of `state_dict`.

        Past `memory` bytes the result is a `np.memmap` of a temporary file, which goes with it.
        """
        return self._differentiate(self._encode(pairs))[1]

    def scores(
        self,
        forget: Any,
        retain: Any,
        *,
        damping: float | None = None,
        pretrained: "LanguageModel | None" = None,
    ) -> Scores:
        """Rank the examples before unlearning; see `Scores`.

        `pretrained` is the model before it met these examples: by default this one without LoRA.
        """
        if damping is not None:
            damping = checks.number(damping, "damping", positive=True)
        forget, retain = texts(forget, "forget"), texts(retain, "retain")
        examples = self._encode(forget, "forget") + self._encode(retain, "retain")
        self._check_trainable()
        before = (self._without_lora() if pretrained is None else pretrained).loss(forget + retain)
        loss, rows = self._differentiate(examples)
        return Scores.of(gradients.inner_products(rows), len(forget), loss, before, damping)

    def fine_tune(
        self,
        pairs: Any,
        *,
        epochs: int,
        lr: float,
        batch_size: int = 8,
        bfloat16: bool = False,
        rng: Any = 0,
    ) -> "LanguageModel":
        """The model after Adam on the mean loss. `bfloat16` runs the products in that type."""
        steps = training.tuning(self._encode(pairs), *_schedule(epochs, batch_size, rng))
        return self._trained(steps, lr, bfloat16)

    def unlearn(
        self,
        method: Reweighting,
        forget: Any,
        retain: Any,
        *,
        epochs: int,
        lr: float,
        batch_size: int = 8,
        bfloat16: bool = False,
        rng: Any = 0,
    ) -> "LanguageModel":
        """The model after Adam on R + (rho/n) Σ φ(ℓ), for `epochs` passes over the forget rows."""
        if not isinstance(method, Reweighting) or method.frozen:
            raise TypeError(
                f"method is {method!r}. A language model trains with GradDiff, NPO, SimNPO or "
                "another lv.Reweighting, without frozen=True, which needs the retrained model."
            )
        forget, schedule = texts(forget, "forget"), _schedule(epochs, batch_size, rng)
        pushed, kept = self._encode(forget, "forget"), self._encode(retain, "retain")
        steps = training.unlearning(method, pushed, kept, self.loss(forget), *schedule)
        return self._trained(steps, lr, bfloat16)

    def _check_trainable(self) -> None:
        if not self._weights:
            raise ValueError(
                "The module has no trainable parameter. Add LoRA with peft.get_peft_model, or load "
                "an adapter with is_trainable=True."
            )

    def _without_lora(self) -> "LanguageModel":
        updates = {name: w for name, w in self._weights.items() if ".lora_B." in name}
        only = all(name in updates or ".lora_A." in name for name in self._weights)
        # PiSSA, OLoRA and their like move part of the pretrained weights into the adapter.
        configs = getattr(self.module, "peft_config", {}).values()
        plain = all(getattr(c, "init_lora_weights", None) in PLAIN_STARTS for c in configs)
        if not (only and plain and any(w.any() for w in updates.values())):
            raise ValueError(
                "The score needs the model as it was before fine-tuning, and this one is not that "
                "model plus a trained LoRA. Pass pretrained=from_language_model(...)."
            )
        return self.with_state({**self._weights, **{name: 0 * w for name, w in updates.items()}})

    def _encode(self, pairs: Any, name: str = "pairs") -> list[Example]:
        limit = getattr(self.module.config, "max_position_embeddings", None) or np.inf
        examples = encode(self.tokenizer, pairs, self.prompt, limit, name)
        words = len(self.module.get_input_embeddings().weight)
        if (last := max(max(tokens) for tokens, _ in examples)) >= words:
            raise ValueError(
                f"The tokenizer gives token {last}, but the model has {words}. Use its own "
                "tokenizer, or resize its embeddings."
            )
        return examples

    def _losses(self, batch: Sequence[Example]) -> Any:
        return losses(self.module, batch, self._prefix)

    @contextmanager
    def _active(self) -> Iterator[list[Any]]:
        """Lend the module a copy of these weights, and afterwards give it back its own."""
        if _signature(self.module) != self._signature:
            raise ValueError(
                "The module's frozen parameters, their type or their device have changed. Call "
                "from_language_model on it again."
            )
        parameters = list(_trainable(self.module).values())
        own = [(p.data, p.grad) for p in parameters]
        try:
            with evaluating(self.module), pytorch().inference_mode(False), pytorch().enable_grad():
                for p, weight in zip(parameters, self._weights.values(), strict=True):
                    p.data, p.grad = weight.clone(), None
                yield parameters
        finally:
            for p, (data, grad) in zip(parameters, own, strict=True):
                p.data, p.grad = data, grad

    def _differentiate(self, examples: Sequence[Example]) -> tuple[Array, Array]:
        self._check_trainable()
        wide = any(weight.element_size() == 8 for weight in self._weights.values())
        rows = gradients.storage(len(examples), self.d, "f8" if wide else "f4", self.memory)
        loss, batched = np.empty(len(examples)), True
        with self._active() as parameters:
            for part in batches(examples, self.batch_tokens):
                batch = [examples[i] for i in part]
                found = batched and gradients.together(self._losses, self.module, parameters, batch)
                batched = bool(found)
                found = found or gradients.singly(self._losses, parameters, batch)
                loss[part], rows[part] = map(_numpy, found)
        return _finite(loss), rows

    def _trained(
        self, steps: list[list[training.Step]], lr: float, bfloat16: bool
    ) -> "LanguageModel":
        self._check_trainable()
        torch, lr = pytorch(), checks.number(lr, "lr", positive=True)
        device = next(iter(self._weights.values())).device.type
        reduced = checks.flag(bfloat16, "bfloat16")

        def backward(step: training.Step) -> None:
            examples, factors = step
            for part in batches(examples, self.batch_tokens):
                # Inside another autocast, a cache of the weights would outlast their step.
                with torch.autocast(device, torch.bfloat16, reduced, cache_enabled=False):
                    loss = self._losses([examples[i] for i in part])
                loss.backward(torch.as_tensor(factors(_numpy(loss), part)).to(loss))

        with self._active() as parameters:
            training.descend(parameters, steps, backward, lr)
            return self.with_state(_trainable(self.module))


def _numpy(tensor: Any) -> Array:
    torch = pytorch()
    return np.asarray(tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32)))


def _finite(loss: Array) -> Array:
    if not np.isfinite(loss).all():
        i = int(np.argmin(np.isfinite(loss)))
        raise ValueError(f"The loss of pair {i} is {loss[i]}. Load the model in float32.")
    return loss


def _schedule(epochs: int, batch_size: int, rng: Any) -> tuple[int, int, np.random.Generator]:
    counts = checks.count(epochs, "epochs"), checks.count(batch_size, "batch_size")
    return *counts, np.random.default_rng(rng)


def from_language_model(
    module: Any,
    tokenizer: Any,
    *,
    prompt: str = PROMPT,
    batch_tokens: int = 1024,
    memory: float = 2**30,
) -> LanguageModel:
    """Wrap a Hugging Face causal language model, usually one with LoRA from peft.

    An example is a (question, answer) pair. Its loss is ℓ = −Σ log p(token) over the answer and
    its end mark, given the prompt, with dropout off. Gradients are over the parameters that
    require one. The module is left as it is.

    Args:
        prompt: What precedes the answer, with `{question}` in it.
        batch_tokens: The most tokens in one pass, padding included; a longer example goes alone.
        memory: Bytes for the gradients, which go to disk past it, and as many again for the
            outputs of frozen lower blocks, which are recomputed past it.

    >>> import peft, tokenizers, transformers
    >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "Ann": 1, ".": 2}, "?"))
    >>> words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    >>> tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".")
    >>> config = transformers.LlamaConfig(
    ...     vocab_size=3, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    ... )
    >>> module = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=2))
    >>> model = from_language_model(module, tokenizer)
    >>> model.tokens([("Who?", "Ann")]), model.gradients([("Who?", "Ann")]).shape
    (array([2]), (1, 64))
    """
    if not isinstance(prompt, str) or "{question}" not in prompt:
        raise ValueError(f"prompt must be text with {{question}} in it, got {prompt!r}.")
    limits = checks.count(batch_tokens, "batch_tokens"), checks.number(memory, "memory")
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None
    if head is None or module.config.is_encoder_decoder or not agrees(module, None):
        raise TypeError(
            f"This {type(module).__name__} does not act as a causal language model, whose logits "
            "at a position depend on the tokens up to it. Load it with AutoModelForCausalLM."
        )
    weights = {name: p.detach().clone() for name, p in _trainable(module).items()}
    prefix = Prefix.find(module, memory)
    prefix = prefix if prefix and agrees(module, prefix) else None
    return LanguageModel(module, tokenizer, prompt, *limits, weights, _signature(module), prefix)
