"""The loss of each answer, without the work that cannot change it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from leverage.adapters.language.examples import Example
from leverage.errors import require


def pytorch() -> Any:
    return require("torch", extra="language")


def device_of(module: Any) -> Any:
    return module.get_input_embeddings().weight.device


@contextmanager
def _full_float32() -> Iterator[None]:
    """Keep float32 products from running in TF32 or bfloat16, by either of PyTorch's settings."""
    torch = pytorch()
    backends: tuple[Any, ...] = (
        torch.backends.cuda.matmul,
        getattr(torch.backends.mkldnn, "matmul", None),
    )
    newer = [(b, b.fp32_precision) for b in backends if hasattr(b, "fp32_precision")]
    for backend, _ in newer:
        backend.fp32_precision = "ieee"  # or the older setting may refuse to be read
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in newer:
            backend.fp32_precision = "none"  # which inherits from a wider setting
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Turn dropout, autocast and TF32 off, and afterwards leave all as it was."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        with _full_float32(), pytorch().autocast(device_of(module).type, enabled=False):
            yield
    finally:
        for part in training:
            part.training = True


def padded(module: Any, batch: Sequence[Example]) -> tuple[Any, Any]:
    """Token ids, and a mask of the positions that predict an answer's token.

    Padding goes on the right, where a causal model cannot see it, so no attention mask is needed.
    """
    torch = pytorch()
    width = max(len(tokens) for tokens, _ in batch)
    ids = [tokens + tokens[-1:] * (width - len(tokens)) for tokens, _ in batch]
    mask = [[start <= t < len(tokens) for t in range(1, width)] for tokens, start in batch]
    device = device_of(module)
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def losses(module: Any, batch: Sequence[Example], prefix: "Prefix | None" = None) -> Any:
    """−Σ log p over each answer's tokens, as a tensor of shape (len(batch),)."""
    torch = pytorch()
    ids, mask = padded(module, batch)
    with ExitStack() as stack:
        # The vocabulary is the widest layer by far. A hook leaves any capping of logits in place.
        head = module.get_output_embeddings()
        stack.enter_context(head.register_forward_pre_hook(lambda _, x: (x[0][mask][None],)))
        if prefix is not None:
            stack.enter_context(prefix.skipped(batch))
        logits = module(input_ids=ids[:, :-1], use_cache=False, return_dict=True).logits.squeeze(0)
    wide = torch.promote_types(logits.dtype, torch.float32)
    entropy = partial(torch.nn.functional.cross_entropy, reduction="none")
    size = 8 if logits.is_cpu else len(logits)  # a few tokens at a time stay in a CPU's cache
    parts = zip(logits.split(size), ids[:, 1:][mask].split(size), strict=True)
    each = torch.cat([entropy(part.to(wide), wanted) for part, wanted in parts])
    return each.new_zeros(mask.shape).masked_scatter(mask, each).sum(1)


class _Reached(Exception):
    """Ends a forward pass at the first trainable block."""


class Prefix:
    """What the frozen lower blocks hand to the first trainable one, computed once an example."""

    def __init__(self, module: Any, blocks: Sequence[Any], memory: float) -> None:
        self.module, self.lower, self.first, self.room = module, blocks[:-1], blocks[-1], memory
        self.states: dict[tuple[int, ...], Any] = {}
        self.tupled = False  # whether a block returns its state inside a tuple

    def __reduce__(self) -> tuple[Any, ...]:
        # The states spell out training text, forgotten text included, so a pickle leaves them out.
        memory = self.room + sum(state.nbytes for state in self.states.values())
        return type(self), (self.module, [*self.lower, self.first], memory)

    @classmethod
    def find(cls, module: Any, memory: float) -> "Prefix | None":
        """The frozen blocks, if there are some and all that trains lies in the blocks above."""
        trainable = {id(p) for p in module.parameters() if p.requires_grad}
        for blocks in module.modules():
            if isinstance(blocks, pytorch().nn.ModuleList):
                held = [trainable & set(map(id, block.parameters())) for block in blocks]
                if trainable and set().union(*held) == trainable:
                    depth = next(k for k, some in enumerate(held) if some)
                    return cls(module, list(blocks)[: depth + 1], memory) if depth else None
        return None

    def _compute(self, batch: Sequence[Example]) -> dict[tuple[int, ...], Any]:
        torch, ids = pytorch(), padded(self.module, batch)[0]

        def note(_: Any, inputs: Any, output: Any) -> None:
            self.tupled = isinstance(output, tuple)
            raise _Reached(output[0] if self.tupled else output)

        # Never in reduced precision: a state must not depend on who asked for it first.
        full = torch.autocast(ids.device.type, enabled=False)
        try:
            with torch.no_grad(), full, self.lower[-1].register_forward_hook(note):
                self.module(input_ids=ids[:, :-1], use_cache=False)
        except _Reached as reached:
            pairs = zip(batch, reached.args[0], strict=True)
            return {tokens: state[: len(tokens) - 1].clone() for (tokens, _), state in pairs}
        raise RuntimeError("The model does not call its blocks in turn.")

    @contextmanager
    def skipped(self, batch: Sequence[Example]) -> Iterator[None]:
        """While this lasts, the lower blocks answer from memory."""
        missing = [example for example in batch if example.tokens not in self.states]
        fresh = self._compute(missing) if missing else {}
        for tokens, state in fresh.items():
            if state.nbytes <= self.room:
                self.states[tokens], self.room = state, self.room - state.nbytes
        states = [fresh[tokens] if tokens in fresh else self.states[tokens] for tokens, _ in batch]
        hidden = pytorch().nn.utils.rnn.pad_sequence(states, batch_first=True)
        own = [vars(block).get("forward") for block in self.lower]
        try:
            for block in self.lower:
                block.forward = lambda *_, **__: (hidden,) if self.tupled else hidden
            yield
        finally:
            for block, forward in zip(self.lower, own, strict=True):
                del block.forward
                if forward is not None:
                    block.forward = forward


def agrees(module: Any, prefix: Prefix | None) -> bool:
    """Whether `losses` gives, for a padded batch, what the plain model gives for each example."""
    torch = pytorch()
    words, head = module.get_input_embeddings().weight.shape[0], module.get_output_embeddings()
    batch = [Example(tuple((7 * t + size) % words for t in range(size)), 2) for size in (4, 8)]
    with evaluating(module), torch.no_grad():
        plain = []
        for example in batch:
            ids = padded(module, [example])[0]
            logits = module(input_ids=ids, use_cache=False, return_dict=True).logits[0, 1:-1]
            plain.append((logits.float(), ids[0, 2:]))
        try:
            wanted = [torch.nn.functional.cross_entropy(*both, reduction="sum") for both in plain]
            found = losses(module, batch, prefix).float()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False  # a layout that the hooks do not fit
    rounding = max(torch.finfo(head.weight.dtype).eps * 4, 1e-4)
    return bool(torch.allclose(found, torch.stack(wanted), rtol=rounding, atol=rounding))
