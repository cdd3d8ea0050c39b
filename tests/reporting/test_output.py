"""Reports as text, frames, JSON and pages; plots; and the demo."""

import io
import json
import pickle
import sys
from base64 import b64decode
from functools import cache
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import leverage as lv
from leverage.__main__ import main
from tests.reporting.cases import case

MARKUP, FORMULA = '<script>alert("x")</script>', r"$\nope$ & 5%s"
NAMES = [
    MARKUP,
    FORMULA,
    "_hidden",
    "模型 é\U0001d49c\U0010fffd",
    "two\nlines\x1b\ud800",
    "long " * 40,
]


@cache
def report():
    data = case("multiclass")
    models = dict.fromkeys(NAMES, lv.GradDiff(data.split.rho_max / 4))
    models["harsh"] = lv.GradDiff(1e3)
    models["masked"] = lambda x: data.split.retrained.outputs(x) - [np.inf, 0, 0]
    references = [data.split.model]
    return lv.audit(data.split, models, test=data.test, references=references, limits={"rms": 0.1})


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def drawn(result):
    """The axes after a real draw, at which a missing glyph or a bad formula would fail."""
    ax = Figure(layout="constrained").subplots()
    assert lv.plot(result, ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), format="png", dpi=40)
    return ax


def lines(ax):
    return {line.get_label(): line for axes in ax.figure.axes for line in axes.lines}


def test_the_text_holds_every_model_and_the_caveat():
    text = str(report())
    assert all(line.isprintable() for line in text.split("\n"))
    for part in (MARKUP, "unstable", "approximate", "linearisation", "no proof"):
        assert part in text
    assert str(pickle.loads(pickle.dumps(report()))) == text


def test_the_frame_has_a_row_for_each_model_and_set_of_rows():
    data = case("binary")
    result = lv.audit(data.split, {"harsh": lv.GradDiff(1e3)}, test=data.test)
    frame = result.to_frame().set_index(["model", "rows"])
    assert len(frame) == 9
    assert frame.loc[("original", "test"), "kl"] == result["original"].test.kl
    assert frame.loc["harsh", "rms"].isna().all()
    assert (frame.loc["harsh", "stability"] == "unstable").all()


def test_json_is_strict_and_loses_nothing(tmp_path):
    report().save(tmp_path / "audit.json")
    saved = json.loads((tmp_path / "audit.json").read_bytes(), parse_constant=pytest.fail)
    models = {model["name"]: model for model in saved["models"]}
    assert list(models) == list(report())
    assert models[MARKUP]["test"] == vars(report()[MARKUP].test)
    assert models[MARKUP]["evidence"] == vars(report()[MARKUP].evidence)
    assert (models["harsh"]["forget"], models["masked"]["test"]["kl"]) == (None, "Infinity")
    assert saved["spread"]["forget"]["rms"] == [report()["original"].forget.rms] * 2
    assert len(saved["verdicts"]) == 3 * (len(models) - 1)


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-01", periods=6),
        pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]]),
        pd.Index([f"<b>{i}" for i in range(6)]),
    ],
)
def test_ids_of_any_type_are_saved_and_drawn(index, tmp_path):
    X = pd.DataFrame({"x": np.arange(6.0)}, index)
    model = lv.ridge(X, X["x"] ** 2)
    result = lv.audit(lv.split(model, [index[0]]), {})
    result.save(tmp_path / "audit.json")
    listed = json.loads((tmp_path / "audit.json").read_bytes())["models"][1]["most_affected"]
    assert len({str(row["id"]) for row in listed}) == 5
    assert "b" not in Page(result._repr_html_()).tags
    assert len({text.get_text() for text in drawn(lv.leave_out(model)).texts}) == 5


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    report().save(tmp_path / "audit.html")
    page = Page((tmp_path / "audit.html").read_text(encoding="utf-8"))
    for parsed in (page, Page(report()._repr_html_())):
        assert "script" not in parsed.tags
        assert {MARKUP, FORMULA} <= set(parsed.texts)
    assert len(page.links) == 2
    for link in page.links:
        kind, _, content = link.partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(b64decode(content)).tag.endswith("svg")


def test_without_matplotlib_the_page_says_what_to_install(tmp_path, monkeypatch):
    for name in ("matplotlib.style", "matplotlib.pyplot"):
        monkeypatch.setitem(sys.modules, name, None)
    report().save(tmp_path / "audit.html")
    page = Page((tmp_path / "audit.html").read_text(encoding="utf-8"))
    assert "table" in page.tags
    assert any("[plot]" in text for text in page.texts)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        lv.plot(report())


def test_other_suffixes_and_results_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        report().save(tmp_path / "audit.csv")
    with pytest.raises(TypeError, match="Sweep, Run, Report"):
        lv.plot(case("ridge").split)
    with pytest.raises(TypeError, match="one Matplotlib Axes"):
        lv.plot(report(), ax=Figure().subplots(2))


def test_a_report_is_drawn_with_its_names_as_text():
    ax = drawn(report())
    shown = [label.get_text().split("\n")[0] for label in ax.get_yticklabels()]
    assert shown[:4] == ["original", *NAMES[:3]]
    assert ax.containers[1][0].get_width() == report()["original"].retain.rms
    assert "inf" in {text.get_text() for text in ax.texts}


def test_a_sweep_shows_loss_gaps_bounds_and_limit():
    split = case("ridge").split
    sweep = split.sweep(split.rho_max * np.array([1.5, 0.9, 0.5, 0.0]))
    found = lines(drawn(sweep))
    for label, values in {
        "forget gap": sweep.rms_forget,
        "retain gap": sweep.rms_retain,
        "forget bound": sweep.bound_forget,
        "retain bound": sweep.bound_retain,
        "forget loss (right)": sweep.forget_loss,
    }.items():
        np.testing.assert_array_equal(found[label].get_xydata(), np.c_[sweep.rhos, values][::-1])
    assert found[f"rho_max = {split.rho_max:.4g}"].get_xdata()[0] == split.rho_max


@pytest.mark.parametrize("rhos", [[], [0.0], [1e6, 1e7], np.geomspace(1e-9, 1e-3, 5)])
@pytest.mark.parametrize("method", [lv.NPO(), lv.Newton()])
def test_an_odd_sweep_is_drawn_without_bounds(rhos, method):
    assert not any(
        "bound" in label for label in lines(drawn(case("binary").split.sweep(rhos, method)))
    )


@pytest.mark.parametrize(("rho", "steps"), [(0.1, 0), (0.1, 30), (1e3, 200)])
def test_a_run_marks_its_best_step(rho, steps):
    run = case("ridge").split.run(lv.GradDiff(rho), steps)
    ax = drawn(run)
    assert run.status in ax.get_title()
    assert lines(ax)[f"closest to retraining: step {run.best_step}"].get_xdata()[0] == run.best_step


@pytest.mark.parametrize("groups", [None, np.repeat([*NAMES[:4], "a", "b"], 15)])
@pytest.mark.parametrize("kind", ["ridge", "several outputs"])
def test_an_influence_plot_names_the_top_rows(kind, groups):
    out = lv.leave_out(case(kind).split.model, groups)
    named = {text.xy[0]: text.get_text() for text in drawn(out).texts}
    hats = dict(zip(out.ids, out.hat, strict=True))
    assert set(named) == {hats[name] for name in out.top(5).ids}
    assert all(named[hats[name]] == str(name) for name in out.top(5).ids if str(name).isascii())


@pytest.mark.parametrize("alphas", [[1.0], [100, 0, 0.01, 1], np.geomspace(1e-3, 1e3, 7)])
def test_a_path_marks_its_best_alpha(alphas):
    path = lv.ridge_path(case("ridge").X, case("ridge").y, alphas)
    ax = drawn(path)
    best = lines(ax)[f"best alpha = {path.best_alpha:.4g}"]
    assert best.get_xydata().tolist() == [[path.best_alpha, path.errors.min()]]
    assert ax.get_xlim()[0] < min(alphas) <= max(alphas) < ax.get_xlim()[1]


def test_the_demo_on_an_ascii_console(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["--out", str(folder := tmp_path / "démo")])
    printed = console.buffer.getvalue().decode()
    table = np.loadtxt(printed.split("rms_retain\n")[1].split("\n\n")[0].splitlines())
    assert (np.diff(table, axis=0) > 0).all()
    assert {file.name for file in folder.iterdir()} == {"demo.png", "audit.html", "audit.json"}
    verdicts = json.loads((folder / "audit.json").read_bytes())["verdicts"]
    assert [v["model"] for v in verdicts if v["value"] is not None and v["value"] < 1e-11] == [
        "scikit-learn refit"
    ]
