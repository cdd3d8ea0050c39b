"""The models of the TOFU study, each trained once and kept on disk."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from leverage.adapters.language import LanguageModel, from_language_model
from leverage.adapters.language.forward import pytorch
from leverage.data.files import replacing, to_json
from leverage.errors import require
from leverage.experiments.harness import Record


def device() -> Any:
    torch = pytorch()
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def fast_bfloat16() -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulating it is slower than float32."""
    torch = pytorch()
    if device().type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device().type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def load(name: str, layers: int, rank: int) -> LanguageModel:
    """The pretrained model in float32, with LoRA on every matrix of its top `layers` blocks."""
    torch = pytorch()
    transformers, peft = (require(part, extra="language") for part in ("transformers", "peft"))
    # On answers this short, plain attention has the faster backward pass.
    module = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    lowest = module.config.num_hidden_layers - layers
    targets = [
        path.removesuffix(".weight")
        for path, weight in module.named_parameters()
        if weight.ndim == 2 and (block := re.search(r"\.(\d+)\.", path)) and int(block[1]) >= lowest
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    module = peft.get_peft_model(module, config).to(device())
    return from_language_model(module, transformers.AutoTokenizer.from_pretrained(name))


def initialised(model: LanguageModel, rng: np.random.Generator) -> LanguageModel:
    """LoRA's usual start, A uniform and B zero, drawn from `rng` to be the same on any device."""
    state = model.state_dict()
    for name, weight in state.items():
        bound = weight.shape[1] ** -0.5 if "lora_A" in name else 0.0
        state[name] = pytorch().as_tensor(rng.uniform(-bound, bound, tuple(weight.shape)))
    return model.with_state(state)


class Stages:
    """Results kept under their names in one folder, so that a stopped run resumes."""

    def __init__(self, folder: Path, base: Callable[[], LanguageModel]) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.base = folder, base

    def _file(self, name: str, make: Callable[[], Any], write: Callable[[Any, Any], Any]) -> Path:
        file = self.folder / name
        if not file.exists():
            start = time.perf_counter()
            made = make()  # first, so that a killed run leaves no partial file
            with replacing(file) as stream:
                write(made, stream)
            print(f"  {self.folder.name}/{name}: {time.perf_counter() - start:.1f} s", flush=True)
        return file

    def model(self, name: str, train: Callable[[], LanguageModel]) -> LanguageModel:
        file = self._file(f"{name}.pt", lambda: train().state_dict(), pytorch().save)
        return self.base().with_state(pytorch().load(file, "cpu", weights_only=True))

    def record(self, name: str, measure: Callable[[], Record]) -> Record:
        file = self._file(
            f"{name}.json", measure, lambda made, to: to.write(to_json(made).encode())
        )
        return dict(json.loads(file.read_text(encoding="utf-8")))
