"""`compare` against its definitions in 400-digit arithmetic."""

import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax

import leverage as lv

EPS, THRESHOLD, TINY, INF = np.finfo(float).eps, 30, 1e-300, np.inf
MORE = settings(max_examples=6 * settings.default.max_examples)


def distribution(row, kind):
    row = [mpmath.mpf(float(value)) for value in row]
    if kind == "logits":
        row = [mpmath.exp(z) for z in ([0, *row] if len(row) == 1 else row)]
    elif len(row) == 1:
        row = [1 - row[0], row[0]]
    return [value / mpmath.fsum(row) for value in row]


@mpmath.workdps(400)
def definitions(outputs, reference, kind, label):
    q, p = distribution(outputs, kind), distribution(reference, kind)
    gaps = [abs(a - b) for a, b in zip(q, p, strict=True)]
    return {
        "l1": float(mpmath.fsum(gaps)),
        "prob_max": float(max(gaps)),
        "prob_rms": float(mpmath.sqrt(mpmath.fsum(gap**2 for gap in gaps) / len(gaps))),
        "kl": float(mpmath.fsum(b * mpmath.log(b / a) for a, b in zip(q, p, strict=True) if b)),
        "loss": float(-mpmath.log(q[label])),
    }


@st.composite
def logit_rows(draw, scales=(0.01, 1, 5, 30, 300, 1e4)):
    rng, width = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(1, 8))
    reference = draw(st.sampled_from(scales)) * rng.standard_normal(width)
    size = draw(st.sampled_from([1e-13, 1e-8, 1e-3, 0.5, 3, *scales[3:4], max(scales)]))
    outputs = reference + size * rng.standard_normal(width)
    return outputs, reference, int(rng.integers(max(2, width)))


@MORE
@given(logit_rows(), st.sampled_from([0, 0, 100, -1e4]))
def test_logits_keep_their_relative_accuracy_however_small_the_gap(rows, shift):
    outputs, reference, label = rows
    outputs = outputs + shift * (len(outputs) > 1)
    found = lv.compare([outputs], [reference], "logits", [label])
    # exp(z) turns one rounding of z into a relative error of |z|, up to the point of underflow.
    condition = 1 + min(745, max(np.ptp(np.append(z, z[0] * (len(z) > 1))) for z in rows[:2]))
    for name, true in definitions(outputs, reference, "logits", label).items():
        error = abs(getattr(found, name) - true)
        assert error / (EPS * condition * true + TINY) < THRESHOLD, name


@MORE
@given(logit_rows(scales=(0.01, 1, 5)), st.sampled_from([np.float32, np.float64]))
def test_probabilities_are_as_accurate_as_their_own_digits_allow(rows, dtype):
    q, p = ((softmax(z) if len(z) > 1 else expit(z / 2)).astype(dtype) for z in rows[:2])
    found = lv.compare([q], [p], "probabilities", [rows[2]])
    true = definitions(q, p, "probabilities", rows[2])
    # What is left of a change after scaling to a sum of 1 is accurate relative to all of it.
    change = np.abs(q.astype(float) - p)
    condition = 1 - np.log(float(min(q.min(), p.min())))
    sizes = {"loss": true["loss"], "kl": true["kl"] + true["kl"] ** 0.5 * change.sum()}
    for name, value in true.items():
        size = sizes.get(name, value + change.sum())
        assert abs(getattr(found, name) - value) / (EPS * condition * size + TINY) < THRESHOLD, name
    assert (found.rms, found.max) == (found.prob_rms, found.prob_max)


def test_the_textbook_kl_fails_where_ours_does_not():
    reference = np.array([0.3, -1.2, 2.0])
    outputs = reference + np.array([1e-10, 0, -1e-10])
    true = definitions(outputs, reference, "logits", 0)["kl"]
    textbook = softmax(reference) @ (log_softmax(reference) - log_softmax(outputs))
    assert abs(textbook - true) > true / 2
    assert lv.compare([outputs], [reference], "logits").kl == pytest.approx(true, 30 * EPS, 0)


def test_equal_accuracy_hides_a_large_gap():
    first, second = [[0.51, 0.49]], [[0.99, 0.01]]
    one, other = (
        lv.compare(*pair, "probabilities", [1]) for pair in [(first, second), (second, first)]
    )
    assert one.accuracy == other.accuracy == 0
    assert one.l1 == pytest.approx(0.96, 30 * EPS)
    assert one.kl == pytest.approx(0.99 * np.log(0.99 / 0.51) + 0.01 * np.log(0.01 / 0.49))


@pytest.mark.parametrize(
    ("kind", "outputs", "reference", "kl", "l1"),
    [
        ("probabilities", [1, 0], [0.5, 0.5], INF, 1),
        ("probabilities", [0.5, 0.5], [1, 0], np.log(2), 1),
        ("probabilities", [1, 0], [1, 0], 0, 0),
        ("probabilities", [0], [1], INF, 2),
        ("probabilities", [1], [1], 0, 0),
        ("logits", [0, -INF], [0, 0], INF, 1),
        ("logits", [0, -INF], [0, -1e4], INF, 0),
        ("logits", [0, 0], [0, -INF], np.log(2), 1),
        ("logits", [1, 1, -INF], [0, 0, -INF], 0, 0),
        ("logits", [0, 0], [INF, 3], np.log(2), 1),
        ("logits", [INF, 0], [0, 0], INF, 1),
        ("logits", [INF, 0], [INF, 5], 0, 0),
        ("logits", [-INF], [INF], INF, 2),
        ("logits", [0], [INF], np.log(2), 1),
        ("logits", [-1e4, 1e4], [1e4, -1e4], 2e4, 2),
    ],
)
def test_certainty(kind, outputs, reference, kl, l1):
    found = lv.compare([outputs], [reference], kind, [0])
    assert (found.kl, found.l1) == pytest.approx((kl, l1))
    assert not np.isnan([found.rms, found.max, found.loss]).any()


def test_a_class_masked_in_both_keeps_a_tiny_kl_and_a_finite_gap():
    masked = lv.compare([[1e-9, 0, -INF]], [[0, 0, -INF]], "logits")
    assert (masked.kl, masked.max) == pytest.approx((1e-18 / 8, 1e-9), 30 * EPS, 0)


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_one_column_is_the_second_of_two_classes(kind):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 50)) if kind == "logits" else rng.uniform(size=(2, 50))
    labels = rng.integers(2, size=50)
    wide = (np.c_[0 * z if kind == "logits" else 1 - z, z] for z in (a, b))
    one, two = lv.compare(a, b[:, None], kind, labels == 1), lv.compare(*wide, kind, labels)
    for name in ("accuracy", "loss", "max", "prob_rms", "prob_max", "l1", "kl"):
        assert getattr(one, name) == pytest.approx(getattr(two, name), 30 * EPS)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e100])
def test_values(scale):
    found = lv.compare(scale * np.array([[3, 0], [0, -4]]), np.zeros((2, 2)), "values")
    expected = scale * np.array([2.5, 4, 3.5])
    assert (found.rms, found.max, found.l1) == pytest.approx(expected, THRESHOLD * EPS, 0)
    assert found.kl is found.accuracy is found.loss is None
    assert lv.compare([1, 2], [0, 0], "values", labels=[0, 5]).loss == 2.5


def test_small_integers_do_not_wrap_around():
    assert lv.compare(np.uint8([0]), np.uint8([255]), "values").max == 255


@pytest.mark.parametrize("classes", [3, 1000, 50_000])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_rounded_probabilities_are_accepted_and_a_wrong_sum_is_not(dtype, classes):
    torch = pytest.importorskip("torch")
    logits = torch.tensor(np.random.default_rng(0).normal(size=(8, classes)), requires_grad=True)
    p = logits.to(getattr(torch, dtype)).softmax(dim=1)
    found = lv.compare(p, logits.softmax(dim=1), "probabilities")
    assert 0 <= found.kl < THRESHOLD * torch.finfo(p.dtype).eps ** 2
    assert lv.compare(p.tolist(), p, "probabilities").kl == 0
    with pytest.raises(ValueError, match="sums to 1"):
        lv.compare(p * (1.001 if dtype == "float32" else 1.05), p, "probabilities")


def test_many_rows_need_less_memory_than_the_input():
    a, b = np.random.default_rng(0).normal(size=(2, 20_000, 200)).astype(np.float32)
    tracemalloc.start()
    found = lv.compare(a, b, "logits")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes
    assert found.rms == pytest.approx(np.sqrt(np.mean((a.astype(float) - b) ** 2)), 30 * EPS)


FRAME = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], [1], "logit"), "kind must be one of"),
        (([[0.5, 0.6]], [[0.5, 0.5]], "probabilities"), "Row 0 of outputs .* sum 1.1"),
        (([[0.5, 0.5]], [[0.5, 0.499]], "probabilities"), "Row 0 of reference .* sums to 1"),
        (([[1.2, -0.2]], [[0.5, 0.5]], "probabilities"), "between 0 and 1"),
        (([0.5, 1.5], [0.5, 0.5], "probabilities"), "Row 1 .* between 0 and 1"),
        (([[np.nan, 1]], [[0, 1]], "probabilities"), "nan"),
        (([0, np.nan], [0, 0], "logits"), "never NaN"),
        (([[-INF, -INF]], [[0, 0]], "logits"), "no probabilities"),
        (([[INF, INF]], [[0, 0]], "logits"), "no probabilities"),
        (([INF], [0], "values"), "finite"),
        (([[1, 2]], [1, 2], "values"), r"\(1, 2\), but reference has shape \(2, 1\)"),
        (([], [], "values"), "not be empty"),
        ((np.ones((2, 2, 2)), np.ones((2, 2, 2)), "logits"), "reshape"),
        (([[1, 2]], [[1, 2]], "logits", [-1]), "labels holds -1"),
        (([[1, 2]], [[1, 2]], "logits", [0.5]), "labels holds 0.5"),
        (([[1, 2]], [[1, 2]], "logits", [0, 1]), "labels has shape"),
        (([[1, 2]], [[1, 2]], "values", [0]), "labels has shape"),
        (([1j], [1], "values"), "complex"),
        ((FRAME, FRAME[::-1], "values"), "different indexes"),
        ((FRAME, FRAME[["b", "a"]], "values"), "in the order"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lv.compare(*arguments)
