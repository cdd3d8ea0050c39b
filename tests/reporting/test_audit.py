"""The figures of an audit, against plain formulas, scikit-learn and real refits."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, rel_entr, softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import roc_auc_score

import leverage as lv
from tests.reporting.cases import FORGET, KINDS, case

CLOSE = {"rel": 1e-9, "abs": 0}  # the accuracy that a ridge gap promises


def plainly(model, outputs, reference, y):
    """The figures, and each row's loss, by the textbook formulas."""
    outputs, reference = (np.reshape(z, (len(y), -1)) for z in (outputs, reference))
    gap = outputs - reference
    figures = {"rms": np.sqrt(np.mean(gap**2)), "max": np.abs(gap).max()}
    if model.classes is None:
        losses = np.square(outputs - np.reshape(np.asarray(y), outputs.shape)).sum(axis=1) / 2
        return figures | {"l1": np.abs(gap).sum(axis=1).mean(), "loss": losses.mean()}, losses
    q, p = (
        softmax(z, axis=1) if z.shape[1] > 1 else expit(np.c_[-z, z]) for z in (outputs, reference)
    )
    losses = -np.log(q[model.classes == y[:, None]])
    return figures | {
        "prob_rms": np.sqrt(np.mean((q - p) ** 2)),
        "prob_max": np.abs(q - p).max(),
        "l1": np.abs(q - p).sum(axis=1).mean(),
        "kl": rel_entr(p, q).sum(axis=1).mean(),
        "accuracy": np.mean(model.classes[q.argmax(axis=1)] == y),
        "loss": losses.mean(),
    }, losses


def assert_entry(entry, data, outputs):
    split, losses = data.split, {}
    for rows, (X, y) in data.parts().items():
        figures, losses[rows] = plainly(split.model, outputs(X), split.retrained.outputs(X), y)
        assert {name: entry.figure(name, rows) for name in figures} == pytest.approx(
            figures, **CLOSE
        )
    members = np.repeat([1, 0], [len(losses["forget"]), len(losses["test"])])
    assert entry.auc == pytest.approx(
        roc_auc_score(members, -np.r_[losses["forget"], losses["test"]])
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_figure_for_every_kind_of_model(kind):
    data = case(kind)
    split, method = data.split, lv.NPO(data.split.rho_max / 3, beta=0.5)
    gap = split.gap(method)
    report = lv.audit(split, {"npo": method, "mine": gap.model}, test=data.test)
    assert list(report) == ["retrained", "original", "npo", "mine"]
    assert_entry(report["retrained"], data, split.retrained.outputs)
    assert_entry(report["original"], data, split.model.outputs)
    assert_entry(report["mine"], data, gap.model.outputs)
    assert_entry(report["npo"], data, lambda X: split.retrained.outputs(X) + gap.on(X))
    assert report["npo"].basis == ("exact" if split.exact else "approximate")
    assert report["npo"].evidence == gap.evidence
    assert (report["mine"].basis, report["mine"].stability) == ("observed", None)
    assert list(report["npo"].most_affected.ids) == list(gap.most_affected().ids)
    assert split.reference in str(report)


def test_a_gap_below_the_rounding_of_the_outputs_is_still_exact():
    split, method = case("ridge").split, lv.GradDiff(1e-20)
    entry, gap = lv.audit(split, {"tiny": method})["tiny"], split.gap(method)
    assert (entry.forget.rms, entry.retain.rms) == pytest.approx(
        (gap.rms_forget, gap.rms_retain), **CLOSE
    )


@pytest.mark.parametrize("kind", ["ridge", "multiclass"])
def test_an_unstable_method_does_not_stop_the_report(kind):
    split = case(kind).split
    methods = {"harsh": lv.GradDiff(2 * split.rho_max), "gentle": lv.GradDiff(split.rho_max / 2)}
    report = lv.audit(split, methods)
    assert [report[name].stability for name in methods] == ["unstable", "stable"]
    assert report["harsh"].rho_max == pytest.approx(split.rho_max)
    assert report["harsh"].forget is report["gentle"].test is report["gentle"].auc is None


def test_every_method_says_how_far_to_trust_it():
    class Fading(lv.Reweighting):
        def weight(self, loss, rows):
            return 1 / (1 + loss)

    methods = {
        "own": Fading(0.1),
        "frozen": lv.NPO(0.1, frozen=True),
        "projected": lv.Projected(0.1),
        "newton": lv.Newton(),
        "idle": lv.SimNPO(0.1, beta=500),
    }
    report = lv.audit(case("several outputs").split, methods)
    assert [name for name in methods if report[name].basis != "exact"] == ["frozen"]
    assert [name for name in methods if "saturated" in report[name].note] == ["idle"]
    assert report["newton"].retain.max == 0


def test_ties_count_half_in_the_auc():
    data = case("binary")
    assert lv.audit(data.split, {"flat": lambda x: 0 * x[:, 0]}, test=data.test)["flat"].auc == 0.5


def test_limits_are_judged_one_by_one():
    data = case("multiclass")
    models = {"same": data.split.retrained, "harsh": lv.GradDiff(1e3)}
    limits = {
        "rms": 0,
        "rms_test": 10,
        "accuracy_gap_retain": 0.5,
        "loss_gap_forget": 0,
        "auc_gap": 1,
    }
    report = lv.audit(data.split, models, test=data.test, limits=limits)
    found = {
        name: {v.figure: v.verdict for v in report.verdicts if v.model == name} for name in report
    }
    failed = dict.fromkeys(["rms_forget", "rms_retain", "loss_gap_forget"], "fail")
    passed = dict.fromkeys(["rms_test", "accuracy_gap_retain", "auc_gap"], "pass")
    assert found["original"] == failed | passed
    assert found["same"] == dict.fromkeys(failed | passed, "pass")
    assert found["harsh"] == dict.fromkeys(failed | passed, "unstable")


@pytest.mark.parametrize("wrong", range(1, 6))
def test_a_share_that_equals_its_limit_passes(wrong):
    split, X = case("binary").split, case("binary").test[0]
    y = split.retrained.predict(X)

    def flipped(x):
        return split.retrained.outputs(x) * np.where(np.isin(x[:, 0], X[:wrong, 0]), -1, 1)

    for rows, verdict in ((wrong, "pass"), (wrong - 1, "fail")):
        limits = {"accuracy_gap_test": rows / len(X)}
        assert (
            lv.audit(split, {"m": flipped}, test=(X, y), limits=limits).verdicts[1].verdict
            == verdict
        )


def test_references_tell_a_gap_from_seed_noise():
    split = case("ridge").split

    def shifted(by):
        return lambda x: split.retrained.outputs(x) + by

    models = {"near": shifted(0.25), "far": shifted(2)}
    report = lv.audit(split, models, references=[shifted(0.5), shifted(-1)])
    assert report.spread("rms", "retain") == pytest.approx((0.5, 1))
    assert report.beyond_noise("retain") == ["far"]
    assert "0.5 to 1" in str(report)


@pytest.mark.parametrize("kind", ["ridge", "several outputs", "weighted frame"])
def test_a_scikit_learn_regressor(kind):
    data = case(kind)
    estimator = Ridge(5.0).fit(*data.parts()["retain"])
    report = lv.audit(data.split, {"whole": estimator, "bound": estimator.predict}, test=data.test)
    assert_entry(report["whole"], data, estimator.predict)
    assert_entry(report["bound"], data, estimator.predict)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_probabilities_are_never_taken_for_logits(kind):
    data = case(kind)
    estimator = LogisticRegression(C=0.2).fit(*data.parts()["retain"])
    models = {"whole": estimator, "soft": lambda x: estimator.predict_proba(x)}
    report = lv.audit(data.split, models, test=data.test, limits={"rms_test": 100})
    assert_entry(report["whole"], data, estimator.decision_function)
    assert report["soft"].test.kl == pytest.approx(report["whole"].test.kl, **CLOSE)
    assert report.verdicts[-1].verdict == ("pass" if kind == "binary" else "unknown")


@pytest.mark.parametrize(
    "estimator",
    [RandomForestClassifier(3, random_state=0), SGDClassifier("log_loss", alpha=1, random_state=0)],
)
def test_a_classifier_without_logits_is_judged_by_its_probabilities(estimator):
    data = case("multiclass")
    X, _ = data.test
    entry = lv.audit(data.split, {"m": estimator.fit(data.X, data.y)}, test=data.test)["m"]
    p, q = softmax(data.split.retrained.outputs(X), axis=1), estimator.predict_proba(X)
    assert entry.test.kl == pytest.approx(rel_entr(p, q).sum(axis=1).mean(), **CLOSE)
    assert entry.test.rms is None


def test_a_module_is_called_in_eval_mode_and_left_as_it_was():
    torch, data = pytest.importorskip("torch"), case("multiclass")
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout()).double()
    report = lv.audit(data.split, {"m": module}, test=data.test)
    assert_entry(report["m"], data, lambda X: module[0](torch.tensor(X)).detach().numpy())
    assert module.training
    assert module[1].training


def test_a_pytorch_split_needs_a_real_reference_and_takes_any_module():
    torch = pytest.importorskip("torch")
    nn, rng = torch.nn, np.random.default_rng(0)
    X, y = torch.tensor(rng.normal(size=(40, 1, 3, 3))), torch.tensor(rng.integers(3, size=40))
    torch.manual_seed(0)
    original, retrained, same = (
        nn.Sequential(nn.Flatten(), nn.Linear(9, 3)).double() for _ in "abc"
    )
    other = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten()).double()
    model = lv.from_torch(original, (X[:30], y[:30]), lam=0.01)
    with pytest.raises(ValueError, match="An audit would be circular"):
        lv.audit(lv.split(model, [0, 1]), {})
    models = {"same": same, "other": other, "function": lambda x: other(torch.tensor(x))}
    split = lv.split(model, [0, 1], retrained=retrained)
    report = lv.audit(split, models | {"npo": lv.NPO(1e-3)}, test=(X[30:], y[30:]))
    for name, module in {"same": same, "other": other, "function": other}.items():
        expected = lv.compare(module(X[30:]), retrained(X[30:]), "logits", y[30:])
        assert report[name].test.to_frame().values == pytest.approx(
            expected.to_frame().values, **CLOSE
        )
    assert report["npo"].evidence.reference == report.reference == "the given retrained model"


def test_rows_are_read_in_batches_that_a_function_cannot_spoil():
    X = np.random.default_rng(0).normal(size=(20_000, 200))
    y, before = X[:, 0] + X[:, 1] ** 2, X.copy()
    split = lv.split(lv.ridge(X, y), FORGET)

    def careless(x):
        outputs = split.model.outputs(x)
        x[:] = 0
        return outputs

    tracemalloc.start()
    report = lv.audit(split, {"f": careless, "m": lv.GradDiff(0.5)}, test=(X[:100], y[:100]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert np.array_equal(X, before)
    assert report["f"].retain.rms == pytest.approx(report["original"].retain.rms, **CLOSE)
    assert report["m"].retain.rms == pytest.approx(split.gap(lv.GradDiff(0.5)).rms_retain, **CLOSE)


def test_a_user_may_take_the_names_of_the_baselines():
    split = case("ridge").split
    report = lv.audit(split, {"original": split.retrained, "retrained": split.model})
    assert list(report) == ["(retrained)", "(original)", "original", "retrained"]
    assert report["(original)"].forget == report["retrained"].forget


@pytest.mark.parametrize(
    ("kind", "make", "message"),
    [
        ("ridge", lambda d: {"models": [lv.Newton()]}, "must be a dict"),
        ("ridge", lambda d: {"models": {1: lv.Newton(), "1": lv.Newton()}}, "read the same"),
        ("ridge", lambda d: {"models": {"m": lv.NPO}}, r"models\['m'\] must be"),
        ("ridge", lambda d: {"models": {"m": d.split.gap(lv.Newton())}}, "gap.model"),
        ("ridge", lambda d: {"models": {"m": lambda x: x}}, r"shape \(8, 4\) where"),
        ("ridge", lambda d: {"models": {"m": lambda x: x[:, 0] * np.nan}}, "'m'.* forget rows"),
        ("ridge", lambda d: {"models": {"m": case("wide ridge").split.model}}, "120 features"),
        ("ridge", lambda d: {"models": {"m": case("binary").split.model}}, "has the classes"),
        ("ridge", lambda d: {"references": d.split.model}, "must be a list"),
        ("ridge", lambda d: {"references": [lv.Newton()]}, r"references\[0\] must be"),
        ("ridge", lambda d: {"test": d.X}, "must be a pair"),
        ("ridge", lambda d: {"test": (d.X, d.y[1:])}, "y_test has shape"),
        ("ridge", lambda d: {"test": (d.X[:0], d.y[:0])}, "no rows"),
        ("ridge", lambda d: {"limits": {"kl": 1}}, "limits holds 'kl'"),
        ("ridge", lambda d: {"limits": {"rms_test": 1}}, "limits holds 'rms_test'"),
        ("ridge", lambda d: {"limits": {"rms": np.nan}}, "must be finite"),
        ("binary", lambda d: {"limits": {"accuracy": 0.9}}, "accuracy_gap"),
        ("binary", lambda d: {"test": case("multiclass").test}, "y_test holds 'bee'"),
        ("binary", lambda d: {"models": {"m": lambda x: expit(x[:, 0])}}, "may be probabilities"),
        (
            "binary",
            lambda d: {"models": {"m": LogisticRegression().fit(d.X, d.y == "ant")}},
            "classes",
        ),
        (
            "weighted frame",
            lambda d: {"models": {"m": Ridge().fit(d.X.iloc[:, ::-1], d.y)}},
            "columns",
        ),
        ("weighted frame", lambda d: {"test": (d.X, d.y[::-1])}, "different indexes"),
    ],
)
def test_refusals(kind, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lv.audit(case(kind).split, **{"models": {}} | make(case(kind)))
