"""Rank TOFU's examples before unlearning, and compare with how far they end from retraining."""

import hashlib
from argparse import ArgumentParser
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from leverage.adapters.language import LanguageModel
from leverage.data import checks
from leverage.data.files import to_json
from leverage.errors import require
from leverage.experiments import harness, tofu_data, tofu_models, tofu_report
from leverage.experiments.harness import Record
from leverage.experiments.tofu_data import Rows
from leverage.methods.graddiff import GradDiff, trainer_rho
from leverage.methods.preference import NPO, SimNPO
from leverage.methods.reweighting import Reweighting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXED = {"rank": 32, "unlearning_epochs": 5, "relearning_epochs": 1}
LEARNED = 0.1
"""The original model must keep at most this share of the pretrained model's loss."""


def options(parser: ArgumentParser) -> None:
    harness.common_options(parser)
    add = parser.add_argument
    add("--model", help=f"a causal language model's name or folder (default {MODEL})")
    add("--data", metavar="DIR", help=f"TOFU's files (default: download {tofu_data.PUBLIC})")
    add("--authors", type=int, help="authors in each seed, of whom a fifth go (default 10)")
    add("--layers", type=int, help="how many of the top blocks get LoRA (default 4)")
    add("--epochs", type=int, help="passes of fine-tuning (default 8)")
    add("--lr", type=float, help="rate of fine-tuning, which the others follow (default 0.003)")


def methods(tokens: Any, m: int, lr: float) -> dict[str, tuple[Reweighting, float]]:
    """Each method and its rate. All start by weighing the forget and retained means about 1:1."""
    rho = trainer_rho(1, 1, n=len(tokens), m=m)
    return {
        "GradDiff": (GradDiff(rho), lr / 3),
        "NPO": (NPO(rho), lr),
        "SimNPO": (SimNPO(rho * float(np.mean(tokens[:m]))), lr),  # its weight starts near 1/T
    }


def _measure(model: LanguageModel, rows: Rows) -> Record:
    true, false = (model.loss(p) / model.tokens(p) for p in (rows.paraphrased, rows.perturbed))
    counts = [len(row["perturbed_answer"]) for row in rows.forget]
    return {
        "loss": model.loss(rows.forget + rows.retain),
        "paraphrased": true * model.tokens(rows.paraphrased),
        "truth_ratio": tofu_report.truth_ratio(true, np.split(false, np.cumsum(counts)[:-1])),
    }


def _score(model: LanguageModel, rows: Rows) -> Record:
    scores = model.scores(*rows)
    names = ("score", "leverage", "influence", "learned", "loss", "gradient_norm", "damping")
    return {name: getattr(scores, name) for name in names} | {
        "tokens": model.tokens(rows.forget + rows.retain)
    }


def _check_learned(scores: Record, m: int) -> None:
    for name, part in tofu_report.parts(m).items():
        loss, learned = (sum(scores[key][part]) for key in ("loss", "learned"))
        if loss > LEARNED * (loss + learned):
            raise ValueError(
                f"The original model has not learned its {name} answers: it keeps "
                f"{loss / (loss + learned):.0%} of the pretrained loss, and {LEARNED:.0%} is the "
                "most allowed. Raise --epochs or --layers, or change --lr."
            )


def _one(seed: int, rows: Rows, stages: tofu_models.Stages, settings: Record) -> Record:
    m, lr, everything = len(rows.forget), settings["lr"], rows.forget + rows.retain
    shared = {name: settings[name] for name in ("batch_size", "bfloat16")}
    models: Record = {}

    def tuned(pairs: list[Record], draw: int) -> LanguageModel:
        rng = np.random.default_rng([seed, draw])
        start = tofu_models.initialised(stages.base(), rng)
        return start.fine_tune(pairs, epochs=settings["epochs"], lr=lr, rng=rng, **shared)

    def relearned(model: LanguageModel) -> Record:
        epochs = settings["relearning_epochs"]
        model = model.fine_tune(rows.retain, epochs=epochs, lr=lr / 3, rng=[seed, 4], **shared)
        return {"relearned": model.loss(rows.forget)}

    def measured(name: str, train: Callable[[], LanguageModel], relearn: bool = True) -> None:
        model = stages.model(name, train)
        models[name] = stages.record(name, partial(_measure, model, rows))
        if relearn:
            models[name] |= stages.record(f"{name}-relearned", partial(relearned, model))

    original = stages.model("original", partial(tuned, everything, 0))
    scores = stages.record("scores", partial(_score, original, rows))
    _check_learned(scores, m)
    measured("original", lambda: original, relearn=False)
    measured("retrained", partial(tuned, rows.retain, 0))
    measured(tofu_report.NOISE, partial(tuned, rows.retain, 1), relearn=False)
    for name, (method, rate) in methods(scores["tokens"], m, lr).items():
        epochs = settings["unlearning_epochs"]
        train = partial(original.unlearn, method, *rows, epochs=epochs, lr=rate, **shared)
        measured(name, partial(train, rng=[seed, 2]))
    return {"seed": seed, "m": m, "scores": scores, "models": models}


def _version(model: str, authors: Any) -> str:
    """Changes with the data, and with the files of a model that is given as a folder."""
    files = sorted(filter(Path.is_file, Path(model).glob("*")))
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(to_json([stamps, authors]).encode()).hexdigest()[:12]


def run(
    out: str | Path,
    seeds: int | None = None,
    quick: bool = False,
    model: str | Path = MODEL,
    data: str | Path | None = None,
    authors: int | None = None,
    layers: int = 4,
    epochs: int = 8,
    lr: float = 3e-3,
) -> Record:
    """Run seeds 1, 2, … Seed 0 is never run, because the score and the rates were chosen on it."""
    seeds = checks.count((1 if quick else 3) if seeds is None else seeds, "seeds")
    authors = checks.count((2 if quick else 10) if authors is None else authors, "authors", least=2)
    settings = FIXED | {
        "model": str(model),
        "authors": authors,
        "layers": checks.count(layers, "layers"),
        "epochs": checks.count(epochs, "epochs"),
        "lr": checks.number(lr, "lr", positive=True),
        "batch_size": min(authors * 2, 8),  # at least ten steps an epoch
        "device": tofu_models.device().type,
        "bfloat16": tofu_models.fast_bfloat16(),
    }
    require("matplotlib", extra="plot")  # before the training, not after it
    pools = tofu_data.load(data)
    settings["version"] = _version(str(model), pools)
    base = cache(partial(tofu_models.load, str(model), layers, FIXED["rank"]))

    def one(seed: int) -> Record:
        rows = tofu_data.deal(*pools, authors, seed)
        folder = harness.cache_folder(out, settings) / f"seed-{seed}"
        return _one(seed, rows, tofu_models.Stages(folder, base), settings)

    records = harness.each_seed(out, settings, range(1, seeds + 1), one)
    summary = tofu_report.summarise(records)
    results = harness.write_results(out, settings | {"seeds": seeds}, summary, seeds=records)
    tofu_report.draw(summary, Path(out) / "tofu.png")
    tofu_report.show(summary)
    return results
