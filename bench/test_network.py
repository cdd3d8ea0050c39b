"""rho_max and one gap for a 784-32-10 tanh network on 4,000 MNIST rows, all in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import LinearOperator, cg, lobpcg
from threadpoolctl import ThreadpoolController

import leverage as lv
from leverage.linalg.krylov import TOLERANCE
from tests.network.cases import module_of

ROWS = np.sort(np.random.default_rng(0).choice(4000, 200, replace=False))


@pytest.fixture(scope="module")
def mnist(data):
    with np.load(data / "mnist_70k.npz") as file:
        return file["x_train"][:4000].reshape(4000, -1) / 255, file["y_train"][:4000].astype(int)


@pytest.fixture(scope="module")
def models(mnist):
    """The original and the retrained model, through each entry."""
    model = lv.mlp(*mnist, hidden=(32,), lam=1e-3)
    retrained = model.forget(ROWS)
    wrapped = lv.from_torch(module_of(model), mnist, lam=1e-3)
    return {"mlp": (model, retrained), "from_torch": (wrapped, module_of(retrained))}


def ours(model, retrained):
    split = lv.split(model, ROWS, retrained=retrained)
    gap = split.gap(lv.GradDiff(split.rho_max / 10))
    return split.rho_max, np.concatenate([gap.forget, gap.retain])


def curvlinops(module, X, y, alpha):
    """Its GGN and KFAC under SciPy's solvers, with NumPy's threads out of the way as in ours."""
    from curvlinops import GGNLinearOperator, KFACInverseLinearOperator, KFACLinearOperator

    X, y, params = torch.tensor(X), torch.tensor(y), list(module.parameters())
    loss, rest = torch.nn.CrossEntropyLoss(reduction="sum"), np.setdiff1d(range(len(X)), ROWS)
    F, G = (
        GGNLinearOperator(
            module, loss, params, [(X[i], y[i])], check_deterministic=False
        ).to_scipy()
        for i in (ROWS, rest)
    )
    H = LinearOperator(G.shape, lambda v: G @ v + alpha * v, dtype=np.float64)
    options = {"check_deterministic": False, "separate_weight_and_bias": False}
    kfac = KFACLinearOperator(module, loss, params, [(X[rest], y[rest])], **options)
    M = KFACInverseLinearOperator(kfac, DAMPING * alpha, use_exact_damping=True).to_scipy()
    force = torch.autograd.grad(loss(module(X[ROWS]), y[ROWS]), params)
    force = torch.nn.utils.parameters_to_vector(force).numpy()
    with ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1):
        start = F @ np.random.default_rng(0).normal(size=(len(force), 1))
        limit = 1 / lobpcg(F, start, B=H, M=M, tol=LOOSEST, maxiter=2000)[0][0]
        step = cg(H - limit / 10 * F, limit / 10 * force, rtol=TOLERANCE, M=M)[0]
    names = dict(module.named_parameters())
    parts = torch.tensor(step).split([tensor.numel() for tensor in params])
    tangent = {name: part.view_as(names[name]) for name, part in zip(names, parts, strict=True)}
    call = partial(torch.func.functional_call, module, args=(X[np.append(ROWS, rest)],))
    return limit, torch.func.jvp(call, (names,), (tangent,))[1].detach().numpy()


LOOSEST = 0.1
"""About the loosest tolerance at which LOBPCG gets rho_max to 1e-6, as we do."""
DAMPING = 16
"""KFAC's, in units of alpha. Of 4, 16 and 64 it takes fewest products: half of those without."""


@pytest.fixture(scope="module")
def peer(mnist, models):
    """The call to race, and its answer."""
    pytest.importorskip("curvlinops")
    call = partial(curvlinops, models["from_torch"][1], *mnist, models["mlp"][0].alpha)
    return call, call()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from within PyTorch
@pytest.mark.parametrize(("entry", "target"), [("mlp", 4.0), ("from_torch", 2.0)])
def test_limit_and_one_gap(race, peer, models, entry, target):
    (limit, gap), (call, (their_limit, their_gap)) = ours(*models[entry]), peer
    assert limit == pytest.approx(their_limit, rel=1e-6)
    assert np.linalg.norm(gap - their_gap) < 1e-5 * np.linalg.norm(gap)
    peers = {"curvlinops with KFAC, LOBPCG and CG": call}
    race(f"rho_max and a gap, {entry}", partial(ours, *models[entry]), peers, target)


@pytest.mark.parametrize("entry", ["mlp", "from_torch"])
def test_sweep(race, models, entry):
    model, retrained = models[entry]
    split = partial(lv.split, model, ROWS, retrained=retrained)
    rhos = split().rho_max * np.linspace(0.01, 0.95, 20)
    peers = {"one gap": lambda: split().gap(lv.GradDiff(rhos[10])).rms_retain}
    race(f"sweep of 20 rhos, {entry}", lambda: split().sweep(rhos), peers, 1 / 5)
