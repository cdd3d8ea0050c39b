import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag, fractional_matrix_power
from scipy.special import log_softmax
from sklearn.datasets import load_digits

from leverage.__main__ import main
from leverage.experiments import continual, rehearsal
from leverage.experiments.continual import Checkpoint, Condition, Examples, Guard


@pytest.fixture(scope="module")
def start():
    x, y = load_digits(return_X_y=True)
    return Checkpoint(*(Examples(x[rows] / 16, y[rows]) for rows in (y < 5, y >= 5)), 3, 32, 0)


def blobs(names, seed):
    rng, codes = np.random.default_rng(seed), np.arange(40) % len(names)
    x = 4 * rng.normal(size=(len(names), 6))[codes] + rng.normal(size=(40, 6))
    return x.round(), np.array(names)[codes]


TASKS = blobs(["$\\cat$", "dog"], 1), blobs(["ant", "蜂"], 2)


def tiny(out, tasks=TASKS, **options):
    return rehearsal.run(out, tasks=tasks, **{"seeds": 1, "steps": 10, "conditions": {}} | options)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(rehearsal.rehearsal_figures, "write", lambda *_: None)


def test_the_study_shows_the_collapse_the_dip_and_the_guard(tmp_path, capsys):
    main(["rehearsal", "--out", str(tmp_path), "--quick"])
    results = json.loads((tmp_path / "results.json").read_text())
    none, plain, guarded = (results["summary"][name] for name in ("none", "rehearsal", "guarded"))
    assert none["a_start"] == plain["a_start"] == guarded["a_start"] > 0.97
    assert none["a_end"] < 0.05
    assert plain["a_lowest"] < 0.3 < 0.85 < plain["a_end"]
    assert min(guarded["a_lowest"], guarded["b_end"]) > 0.9
    assert all(entry["path"] > entry["moved"] for entry in results["summary"].values())
    assert results["flips"]["leverage"]["spearman"] > results["flips"]["margin"]["spearman"]
    np.testing.assert_allclose(np.sum(results["turns"][:5], axis=1), 1)
    assert "0.9676 ± 0.0129" in capsys.readouterr().out
    assert [file.read_bytes()[1:4] for file in tmp_path.glob("*.png")] == [b"PNG"] * 3


def test_the_split_is_the_published_one_and_leaks_no_row(start):
    parts = start.a, start.a_test, start.b, start.b_test
    assert [len(part.y) for part in parts] == [720, 181, 716, 180]
    assert len(np.unique(np.concatenate([part.x for part in parts]), axis=0)) == 1797


def test_conditions_share_their_batches_and_rehearse_only_three_training_rows(start, monkeypatch):
    seen, gradient = [], start.gradient
    monkeypatch.setattr(start, "gradient", lambda *a: seen.append(a[1]) or gradient(*a))
    for condition in rehearsal.CONDITIONS.values():
        list(start.train(condition))
    x = np.reshape([batch.x for batch in seen], (-1, 32, 32, 64))
    y = np.reshape([batch.y for batch in seen], (-1, 32, 32))
    assert (x[:, :, 3:] == x[0, :, 3:]).all()
    assert (y[0] >= 5).all()
    assert set(map(tuple, x[1:, :, :3].reshape(-1, 64))) <= set(map(tuple, start.a.x))


def test_the_lowest_accuracy_and_the_path_count_every_step(start):
    figures, curves, _ = start.watch(Condition())
    layers = [start.network.layers(theta) for theta in start.train(Condition())]
    x, y = start.a_test
    right = [
        ((np.maximum(x @ u + a, 0) @ v + b).argmax(1) == y).mean() for (u, a), (v, b) in layers
    ]
    assert (figures["a_lowest"], figures["a_end"]) == (min(right), right[-1])
    assert curves["step"].tolist() == [0, 5, 10, 15, 20, 25, 30, 32]
    path = sum(np.linalg.norm(p[0][0] - q[0][0]) for p, q in pairwise(layers))
    assert figures["path"] == pytest.approx(path)


def test_the_smoothed_gradient_is_that_of_the_smoothed_loss(start):
    rows, direction = start.b.take(np.arange(8)), np.random.default_rng(0).normal(size=4810)

    def loss(length):
        outputs = start.tape(start.theta + length * direction, rows).outputs
        return -((0.9 * np.eye(10)[rows.y] + 0.01) * log_softmax(outputs, axis=1)).sum()

    slope = start.gradient(start.theta, rows, 1.0, smoothing=0.1) @ direction
    assert slope == pytest.approx((loss(1e-7) - loss(-1e-7)) / 2e-7, rel=1e-6)


def test_the_guard_is_the_inverse_root_of_the_damped_input_moments():
    rng, network = np.random.default_rng(0), continual.Network((3, 4, 2), "relu")
    tape = continual.NetworkTape(network, network.initial(rng), rng.normal(size=(20, 3)))
    blocks = []
    for inputs, width in zip(tape.inputs, (4, 2), strict=True):
        padded = np.c_[inputs, np.ones(20)]
        moment = padded.T @ padded
        metric = np.eye(len(moment)) + 3 * moment / moment.diagonal().mean()
        blocks.append(np.kron(fractional_matrix_power(metric, -0.5), np.eye(width)))
    vector = rng.normal(size=network.size)
    shrunk = Guard(tape, 6.0)(vector, step=continual.HALF_LIFE)
    np.testing.assert_allclose(shrunk, block_diag(*blocks) @ vector)


def test_own_tasks_run_with_any_labels_and_share(tmp_path, capsys):
    results = tiny(tmp_path, steps=150, share=0.25)
    assert results["settings"]["classes"] == ["$\\cat$", "ant", "dog", "蜂"]
    assert results["settings"]["rehearsed_rows"] == 8
    assert results["summary"]["rehearsal"]["a_end"] > results["summary"]["none"]["a_end"]
    assert "published" not in capsys.readouterr().out


@pytest.mark.usefixtures("no_figures")
def test_own_tasks_give_the_same_result_however_they_are_held(tmp_path):
    expected = tiny(tmp_path / "arrays")["summary"]
    (x_a, y_a), (x_b, y_b) = TASKS
    held = (pd.DataFrame(x_a.astype(int)), pd.Series(y_a)), (x_b.tolist(), y_b.tolist())
    np.savez(tmp_path / "tasks.npz", x_a=x_a.astype("f4"), y_a=y_a, x_b=x_b, y_b=y_b)
    assert tiny(tmp_path / "held", held)["summary"] == expected
    assert tiny(tmp_path / "file", None, data=tmp_path / "tasks.npz")["summary"] == expected


@pytest.mark.usefixtures("no_figures")
def test_a_run_resumes_but_never_from_other_data_or_settings(tmp_path, capsys):
    def reused(**options):
        results = tiny(tmp_path, **options)
        return capsys.readouterr().out.count("finished earlier"), results["summary"]

    reused()
    assert reused(seeds=2) == (1, tiny(tmp_path / "fresh", seeds=2)["summary"])
    changed = TASKS[1][0].copy()
    changed[17, 2] += 1
    for options in (
        {"tasks": (TASKS[0], (changed, TASKS[1][1]))},
        {"tasks": (TASKS[0], (TASKS[1][0], TASKS[1][1][::-1]))},
        {"steps": 11},
        {"share": 0.5},
        {"conditions": {"mine": Condition(lr=0.1)}},
        {"conditions": {"mine": Condition(lr=0.2)}},
    ):
        assert reused(**options)[0] == 0


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (TASKS[1][0], "two pairs"),
        ((TASKS[1][0][:, :5], TASKS[1][1]), "X_b has 5"),
        ((TASKS[1][0], TASKS[1][1][:9]), "y_b has shape"),
        ((TASKS[1][0][:3], TASKS[1][1][:3]), "X_b has 3 rows"),
        ((TASKS[1][0] * np.nan, TASKS[1][1]), r"X_b\[0, 0\] is nan"),
        ((TASKS[1][0], np.arange(40) % 2), "mixes labels"),
    ],
)
def test_bad_tasks_are_refused(tmp_path, b, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny(tmp_path, (TASKS[0], b))
