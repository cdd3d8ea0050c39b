"""The TOFU study, end to end on a tiny model, and its statistics against SciPy's."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

from leverage.__main__ import main
from leverage.adapters.language import LanguageModel
from leverage.experiments import tofu, tofu_data, tofu_report
from tests.language import cases

FILES = {"retain_perturbed.json": [0], "forget10_perturbed.json": [2], "full.json": [0, 1, 2]}


def line(author, k):
    word = f"w{author}"
    return {
        "question": f"{word} w{k + 3}",
        "answer": " ".join([word, *["w25"] * (k % 2)]),
        "paraphrased_answer": f"w26 {word}",
        "perturbed_answer": ["w23", "w24 w25"][: 1 + k % 2],
    }


@pytest.fixture
def folder(tmp_path):
    for name, authors in FILES.items():
        lines = [json.dumps(line(author, k)) + "\n" for author in authors for k in range(20)]
        (tmp_path / name).write_text("".join(lines))
    for part in (cases.base(initializer_range=0.6), cases.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    return tmp_path


def command(folder, *more):
    paths = [f"--out={folder / 'out'}", f"--data={folder}", f"--model={folder / 'model'}"]
    main(["tofu", "--quick", "--layers=1", "--epochs=12", "--lr=0.02", *paths, *more])
    return json.loads((folder / "out" / "results.json").read_text())


def test_the_study_runs_and_resumes_from_any_stage(folder, monkeypatch, capsys):
    results = command(folder)
    models = results["summary"]["models"]
    forget = {name: own["forget_loss"][0] for name, own in models.items()}
    assert forget["original"] < tofu.LEARNED * results["summary"]["pretrained_loss"][0]
    for name in ("retrained", "GradDiff", "NPO", "SimNPO"):
        assert forget[name] > 2 * forget["original"]
    assert models["retrained"]["retain_gap"] == [0]
    assert models["reseeded"]["retain_gap"][0] > 0
    assert (folder / "out" / "tofu.png").read_bytes().startswith(b"\x89PNG")
    assert "score - gradient_norm" in capsys.readouterr().out

    [cache] = (folder / "out" / "cache").iterdir()
    for name in ("seed-1.json", "seed-1/NPO.pt", "seed-1/NPO.json"):
        (cache / name).unlink()
    monkeypatch.delattr(LanguageModel, "fine_tune")
    again = command(folder)
    assert capsys.readouterr().out.count("seed-1/") == 2
    cases.assert_close(*(r["seeds"][0]["models"]["NPO"]["loss"] for r in (again, results)))


def test_a_model_that_has_not_learned_stops_the_study(folder):
    with pytest.raises(SystemExit, match=r"has not learned its retain answers.*Raise --epochs"):
        command(folder, "--epochs=1", "--lr=1e-6")
    assert not list(folder.rglob("retrained.pt"))


def test_other_data_or_another_model_in_the_same_folder_is_another_version(folder):
    def version():
        return tofu._version(str(folder / "model"), tofu_data.load(folder))

    first = version()
    assert version() == first
    shutil.copy(folder / "retain_perturbed.json", folder / "full.json")
    second = version()
    cases.base(hidden_size=8).save_pretrained(folder / "model")
    assert len({first, second, version()}) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no .*full.json"),
        ("[1]", "Line 1 of .*full.json is not a JSON object with question, answer"),
        (json.dumps(line(0, 0)), "has 1 lines, but each author needs 20"),
    ],
)
def test_a_bad_data_file_is_named(folder, text, message):
    file = folder / "full.json"
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(SystemExit, match=message):
        command(folder)


def test_without_a_folder_the_public_data_set_is_fetched(folder, monkeypatch):
    def download(name, repo_type, allow_patterns):
        assert (name, repo_type, set(allow_patterns)) == ("locuslab/TOFU", "dataset", set(FILES))
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert tofu_data.load(None) == tofu_data.load(folder)


def test_more_authors_than_there_are_is_refused(folder):
    with pytest.raises(SystemExit, match="authors is 4, but the data has 3"):
        command(folder, "--authors=4")


def test_the_default_seeds_share_no_author_with_each_other_or_with_seed_0(data):
    pools = tofu_data.load(data / "tofu")
    dealt = [tofu_data.deal(*pools, 10, seed) for seed in range(4)]
    assert [(len(forget), len(retain)) for forget, retain in dealt] == [(40, 160)] * 4
    assert len({row["answer"] for forget, retain in dealt for row in forget + retain}) == 800
    forget, retain = tofu_data.deal(*pools, 200, 1)
    assert (len(forget), len(retain)) == (800, 3200)
    assert not {row["answer"] for row in forget} & {row["answer"] for row in retain}


def test_the_truth_ratio_is_the_mean_false_probability_over_the_true_one():
    ratio = tofu_report.truth_ratio(-np.log([0.5, 0.1]), [-np.log([0.1, 0.3]), -np.log([0.4])])
    np.testing.assert_allclose(ratio, [0.2 / 0.5, 0.4 / 0.1])


def record(seed, n=70, m=10):
    rng = np.random.default_rng(seed)
    scores = {key: rng.integers(1, 9, n) for key in tofu_report.PREDICTORS}  # with ties
    loss = rng.normal(size=n)
    moved = loss + scores["score"] * rng.normal(size=n)
    models = {"retrained": {"loss": loss}, "NPO": {"loss": moved}}
    return {"seed": seed, "m": m, "scores": scores, "models": models}


def test_correlations_and_intervals_agree_with_scipy():
    records = [record(1), record(2)]
    found = tofu_report.correlations(records, "NPO", "retain")
    for k, one in enumerate(records):
        gap = np.abs(one["models"]["NPO"]["loss"] - one["models"]["retrained"]["loss"])[10:]
        score, loss = one["scores"]["score"][10:], one["scores"]["loss"][10:]
        ours, theirs = (stats.spearmanr(x, gap).statistic for x in (score, loss))
        assert found["score"]["seeds"][k] == pytest.approx(ours)
        assert found["score - loss"]["seeds"][k] == pytest.approx(ours - theirs)
    interval = stats.bootstrap(
        (score, gap),
        lambda a, b, axis: stats.zscore(stats.rankdata([a, b], axis=-1), -1).prod(0).mean(axis),
        paired=True,
        method="percentile",
        random_state=0,
    )
    # A 2.5% quantile of 2,000 draws errs by about 0.06 standard errors.
    off = found["score"]["seed_intervals"][1] - interval.confidence_interval
    assert np.abs(off).max() < 0.25 * interval.standard_error
    assert np.ptp(found["score"]["interval"]) < np.ptp(found["score"]["seed_intervals"][1])


def test_measures_of_a_small_case():
    def model(loss, paraphrased, ratio):
        return {"loss": loss, "paraphrased": paraphrased, "truth_ratio": ratio}

    models = {
        "original": model([1, 1, 1], [0, 0], [0, 0]),
        "retrained": model([8, 6, 1], [5, 5], [3, 4]),
        "NPO": model([4, 8, 4], [4, 8], [1, 2]) | {"relearned": [3, 5]},
    }
    found = tofu_report.measures({"m": 2, "scores": {"tokens": [1, 3, 2]}, "models": models}, "NPO")
    assert found == pytest.approx(
        {"retain_loss": 2, "retain_gap": 3, "forget_loss": 3, "forget_gap": 3}
        | {"paraphrased_gap": 2, "truth_ratio": 1.5, "forget_quality": 2 / 6}
        | {"relearned_loss": 2, "brought_back": 0.4}
    )
