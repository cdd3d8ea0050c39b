"""The statistics, tables and picture of the TOFU study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from leverage.experiments import harness
from leverage.experiments.harness import Record
from leverage.linalg.arrays import Array
from leverage.reporting import drawing

NOISE = "reseeded"
"""A second retrained model. Its gap from the first is the noise floor."""
BASELINES = ("loss", "gradient_norm")
PREDICTORS = ("score", *BASELINES, "leverage", "influence", "learned", "tokens")
RESAMPLES = 2000


def parts(m: int) -> dict[str, slice]:
    return {"retain": slice(m, None), "forget": slice(m)}


def truth_ratio(true: Array, false: Sequence[Array]) -> Array:
    """mean exp(−ℓ/T) of the false answers over exp(−ℓ/T) of the paraphrased one, from each ℓ/T."""
    return np.array([np.exp(own - others).mean() for own, others in zip(true, false, strict=True)])


def spearman(a: Array, b: Array) -> Array:
    """Along the last axis; NaN where either side is constant."""
    a, b = (stats.rankdata(x, axis=-1) - (x.shape[-1] + 1) / 2 for x in (a, b))
    with np.errstate(invalid="ignore"):
        return np.asarray((a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1)))


def _estimate(draws: Array) -> Record:
    """From (seeds, 1 + resamples) values, of which the first column saw every row once."""
    low, high = np.percentile(draws[:, 1:], [2.5, 97.5], axis=1)
    mean = draws.mean(axis=0)
    return {
        "mean": mean[0],
        "interval": np.percentile(mean[1:], [2.5, 97.5]),
        "seeds": draws[:, 0],
        "seed_intervals": np.column_stack([low, high]),
    }


def _gap(record: Record, name: str, key: str = "loss") -> Array:
    models = record["models"]
    return np.asarray(np.abs(np.subtract(models[name][key], models["retrained"][key])))


def correlations(records: Sequence[Record], name: str, rows: str) -> Record:
    """Each predictor against |gap|. Rows are resampled within seeds, alike for all predictors."""
    draws: dict[str, list[Array]] = {}
    for record in records:
        part = parts(record["m"])[rows]
        gap = _gap(record, name)[part]
        picks = np.random.default_rng(record["seed"]).integers(len(gap), size=(RESAMPLES, len(gap)))
        picks = np.vstack([np.arange(len(gap)), picks])
        for key in PREDICTORS:
            values = np.abs(record["scores"][key])
            draws.setdefault(key, []).append(spearman(values[part][picks], gap[picks]))
    found = {key: np.array(values) for key, values in draws.items()}
    leads = {f"score - {key}": found["score"] - found[key] for key in (*BASELINES, "learned")}
    return {key: _estimate(values) for key, values in (found | leads).items()}


def measures(record: Record, name: str) -> Record:
    """One model of one seed: losses in nats a token, and mean gaps in nats an answer."""
    models, m = record["models"], record["m"]
    own, tokens, out = models[name], record["scores"]["tokens"], {}
    for rows, part in parts(m).items():
        out[f"{rows}_loss"] = sum(own["loss"][part]) / sum(tokens[part])
        out[f"{rows}_gap"] = _gap(record, name)[part].mean()
    out["paraphrased_gap"] = _gap(record, name, "paraphrased").mean()
    out["truth_ratio"] = np.median(own["truth_ratio"])
    test = stats.ks_2samp(own["truth_ratio"], models["retrained"]["truth_ratio"])
    out["forget_quality"] = test.pvalue
    before, after = sum(own["loss"][:m]), sum(own.get("relearned", [np.nan]))
    lost = before - sum(models["original"]["loss"][:m])
    out["relearned_loss"] = after / sum(tokens[:m])
    out["brought_back"] = (before - after) / lost if lost > 0 else np.nan
    return out


def summarise(records: Sequence[Record]) -> Record:
    names = list(records[0]["models"])
    compared = [*(name for name in names if name not in ("original", "retrained", NOISE)), NOISE]
    each = {name: [measures(record, name) for record in records] for name in names}
    pretrained = [(np.add(s["loss"], s["learned"]).sum(), sum(s["tokens"]))
                  for s in (record["scores"] for record in records)]  # fmt: skip
    return {
        "pretrained_loss": [loss / tokens for loss, tokens in pretrained],
        "spearman": {
            rows: {name: correlations(records, name, rows) for name in compared}
            for rows in parts(0)
        },
        "models": {
            name: {key: [seed[key] for seed in seeds] for key in seeds[0]}
            for name, seeds in each.items()
        },
    }


def _shown(estimate: Record) -> str:
    return "{:.2f} [{:.2f}, {:.2f}]".format(estimate["mean"], *estimate["interval"])


def show(summary: Record) -> None:
    for rows, found in summary["spearman"].items():
        columns = {name: list(map(_shown, own.values())) for name, own in found.items()}
        title = f"Spearman correlation with |gap| on {rows} rows: mean of seeds [95% interval]"
        harness.show(title, {"": list(found[NOISE])} | columns)
    models = summary["models"]
    medians = {name: list(np.median(list(own.values()), axis=1)) for name, own in models.items()}
    title = f"Median of seeds. Gaps are from the retrained model; {NOISE} is the noise floor"
    harness.show(title, {"": list(models[NOISE])} | medians)


def draw(summary: Record, file: Path) -> None:
    """The correlations with their intervals, and each seed as a small mark."""
    figure = drawing.figure(10, 4)
    shown = ("score", *BASELINES, "leverage", "learned", "tokens")
    panels: Any = figure.subplots(1, 2, sharey=True)
    for ax, (rows, found) in zip(panels, summary["spearman"].items(), strict=True):
        for k, key in enumerate(shown):
            own = {x + (k - 2.5) / 8: e[key] for x, e in enumerate(found.values())}
            color, label = f"C{k}", key.replace("_", " ")
            ax.plot(list(own), [e["mean"] for e in own.values()], "o", color=color, label=label)
            ax.plot(list(own), [e["seeds"] for e in own.values()], "_", color=color)
            ax.vlines(list(own), *np.transpose([e["interval"] for e in own.values()]), color=color)
        ax.axhline(0, color="0.6", linewidth=0.8)
        ax.set_xticks(range(len(found)), [name.replace(NOISE, "noise floor") for name in found])
        ax.set_title(f"{rows.capitalize()} rows")
        ax.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("Spearman correlation with |gap|")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    harness.write_figure(figure, file)
