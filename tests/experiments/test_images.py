import hashlib
import io
import json
import tarfile

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import pearsonr

import leverage as lv
from leverage.__main__ import main
from leverage.experiments import cifar10, images, mnist
from leverage.experiments.forgetting import CASES, SIDES
from leverage.models.mlp import mlp


def pictures(seed, side=4):
    """Three classes, each a noisy copy of its own pattern."""
    rng, y = np.random.default_rng(seed), np.arange(60) % 3
    x = rng.uniform(0, 255, (3, side, side, 3))[y] + rng.normal(0, 90, (60, side, side, 3))
    return x.clip(0, 255).astype(np.uint8), y


def saved(file, x, y):
    np.savez(file, x_train=x, y_train=y)
    return file


def resnet(folder, seed):
    torch.manual_seed(seed)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[12], depths=[1], layer_type="basic"
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A small archive in the official layout, in place of the official one."""
    (x, y), file = pictures(0, side=32), tmp_path / "small.tar.gz"
    parts = {"data_batch_2": range(30, 60), "test_batch": range(5), "data_batch_1": range(30)}
    with tarfile.open(file, "w:gz") as tar:
        for name, rows in parts.items():
            content = b"".join(
                bytes([y[row]]) + b"".join(x[row, :, :, colour].tobytes() for colour in range(3))
                for row in rows
            )
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(images, "CIFAR_URL", file.as_uri())
    monkeypatch.setattr(images, "CIFAR_SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    return file, x, y


def test_the_archive_is_fetched_once_and_gives_its_training_rows_in_order(tmp_path, archive):
    file, x, y = archive
    for _ in range(2):
        pixels, labels = images.cifar10(tmp_path)
        np.testing.assert_array_equal(pixels, x)
        np.testing.assert_array_equal(labels, y)
        file.unlink(missing_ok=True)
    with pytest.raises(OSError, match="Pass --data"):
        images.cifar10(tmp_path / "elsewhere")


def test_a_damaged_archive_is_refused_and_not_kept(tmp_path, archive):
    archive[0].write_bytes(archive[0].read_bytes()[:-1])
    with pytest.raises(OSError, match="SHA-256"):
        images.cifar10(tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.gz"))


def test_features_are_the_backbones_and_are_cached_by_images_size_and_weights(tmp_path, capsys):
    def extracted(x, pixels=8):
        found = images.features(x, tmp_path, pixels, backbone)
        return found, "features of" in capsys.readouterr().out

    backbone, x = resnet(tmp_path / "resnet", 0), pictures(0, side=8)[0]
    found, _ = extracted(x)
    scaled = (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    whole = transformers.ResNetForImageClassification.from_pretrained(backbone).resnet.eval()
    expected = whole(torch.tensor(np.moveaxis(scaled, 3, 1)).float()).pooler_output[..., 0, 0]
    torch.testing.assert_close(torch.tensor(found).float(), expected)
    assert not extracted(x)[1]
    assert extracted(x[::-1])[1]
    assert extracted(x, 16)[1]
    resnet(tmp_path / "resnet", 1)
    assert extracted(x)[1]


def test_cifar10_ranks_the_curvatures_and_resumes(tmp_path, archive, capsys):
    command = ["cifar10", "--out", str(tmp_path), "--quick", "--rows", "60", "--hidden", "2"]
    command += ["--backbone", resnet(tmp_path / "resnet", 0)]
    main(command)
    results = json.loads((tmp_path / "results.json").read_text())
    for case in CASES:
        cells = results["summary"][case]
        assert cells["seeds"] == 1
        for side in SIDES:
            assert cells["hessian"][side]["correlation"] > 0.98
            assert cells["hessian"][side]["error"] < cells["identity"][side]["error"]
    assert (tmp_path / "cifar10.png").stat().st_size
    assert "0.89 ± 0.03" in capsys.readouterr().out
    main(command)
    assert "finished earlier" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text()) == results


def test_cifar10_scores_agree_with_the_check_and_stop_where_the_minimum_ends():
    x, y = pictures(0, side=2)
    split = lv.split(mlp(x.reshape(60, -1) / 255, y, (2,), lam=0.01), range(3))
    record, check = (
        cifar10._case(split, (0.05, 0.99)),
        split.check(lv.GradDiff(0.05 * split.rho_max)),
    )
    scores = record["at"]["0.05"]["ggn"]["retain"]
    expected = pearsonr(check.gap.retain.ravel(), check.retain.ravel()).statistic
    assert scores == pytest.approx({"correlation": expected, "error": check.error_retain})
    assert record["at"]["0.99"]["ggn"]["retain"] == {"correlation": None, "error": None}
    assert 0.05 < record["ends"] < 0.99


def test_mnist_measures_every_method_and_resumes_only_on_the_same_data(tmp_path, capsys):
    def study(x, y):
        results = mnist.run(tmp_path, 1, data=saved(tmp_path / "x.npz", x, y), rows=60, hidden=2)
        return results["summary"], "finished earlier" in capsys.readouterr().out

    x, y = pictures(0)
    summary, _ = study(x, y)
    assert (summary["random"]["forgotten"], summary["class"]["forgotten"]) == (3, 20)
    models = summary["class"]["models"]
    assert list(models)[2:] == ["GradDiff", "NPO", "SimNPO", "Projected", "Newton"]
    assert models["retrained"]["accuracy"] == models["retrained"]["rms_forget"] == 0
    assert models["GradDiff"]["loss"] > models["retrained"]["loss"] > models["original"]["loss"]
    assert models["SimNPO"]["rms_forget"] < models["NPO"]["rms_forget"]
    assert summary["class"]["simnpo_weights"]["max"] < summary["random"]["simnpo_weights"]["max"]
    assert summary["ratios"]["residual_norm"] > 1
    assert (tmp_path / "mnist.png").stat().st_size
    assert study(x, y)[1]
    x[5, 0, 0, 0] ^= 1
    assert not study(x, y)[1]


def test_the_default_mnist_is_mlxtends():
    pixels, labels = images.mnist()
    assert (pixels.shape, pixels.max()) == ((5000, 784), 255)
    assert np.bincount(labels).tolist() == [500] * 10
