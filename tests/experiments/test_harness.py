import json

import numpy as np
import pytest

from leverage.__main__ import main
from leverage.experiments import harness


def test_an_interrupted_run_resumes_from_the_seeds_it_finished(tmp_path):
    started = []

    def one(seed):
        started.append(seed)
        if started == [0, 1]:
            raise KeyboardInterrupt
        return {"square": np.int64(seed) ** 2}

    with pytest.raises(KeyboardInterrupt):
        harness.each_seed(tmp_path, {"lr": 0.1}, range(3), one)
    records = harness.each_seed(tmp_path, {"lr": 0.1}, range(3), one)
    assert records == [{"square": 0}, {"square": 1}, {"square": 4}]
    assert started == [0, 1, 1, 2]


def test_other_settings_have_another_cache(tmp_path):
    for lr in (0.1, np.nextafter(0.1, 1)):
        assert harness.each_seed(tmp_path, {"lr": lr}, [0], lambda _, lr=lr: {"lr": lr}) == [
            {"lr": lr}
        ]


def test_a_digest_follows_values_shape_and_type_but_not_memory_order():
    x = np.zeros((4, 6))
    x[1, 2] = 1
    others = x, x.reshape(6, 4), x.view(np.int64), x[::-1]
    assert len({harness.digest(other) for other in others}) == 4
    assert harness.digest(np.asfortranarray(x)) == harness.digest(x)


def test_means_and_deviations_agree_with_numpy():
    values = np.random.default_rng(0).normal(size=(5, 3))
    records = json.loads(json.dumps([{"a": {"b": row}, "c": None} for row in values.tolist()]))
    mean, deviation = harness.over_seeds(records)
    np.testing.assert_allclose(mean["a"]["b"], values.mean(axis=0))
    np.testing.assert_allclose(deviation["a"]["b"], values.std(axis=0, ddof=1))
    assert harness.spread(mean["c"], deviation["c"]) == "-"
    assert harness.spread(*harness.over_seeds([0.5])) == "0.500"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "Unknown command 'nothing'"),
        (["rehearsal", "--seeds", "0"], "seeds must be a whole number, at least 1, got 0"),
        (["rehearsal", "--share", "0.001"], "rehearses 0 rows"),
        (["rehearsal", "--data", "other.npz"], "must hold x_a, y_a, x_b, y_b"),
        (["rehearsal", "--data", "words.npz"], "X_a must hold numbers"),
        (["mnist", "--data", "missing.npz"], "No such file"),
        (["mnist", "--data", "text.npz"], "is not an .npz file"),
        (["mnist", "--data", "scaled.npz"], "pixels on the scale 0 to 255"),
        (["mnist", "--data", "other.npz"], "has 30 images, but this run needs 4,000"),
        (["cifar10", "--data", "other.npz", "--rows", "30"], "must have shape"),
    ],
)
def test_the_command_explains_bad_input(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    x, y = np.arange(120).reshape(30, 4), np.arange(30) % 3
    np.savez("other.npz", x_train=x, y_train=y)
    np.savez("scaled.npz", x_train=x / 255, y_train=y)
    np.savez("words.npz", x_a=x.astype(str), y_a=y, x_b=x, y_b=y)
    (tmp_path / "text.npz").write_text("1,2,3")
    with pytest.raises(SystemExit, match=message):
        main([*arguments, "--out", "out"])
