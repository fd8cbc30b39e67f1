"""`verify`, `info` and `fusedloss.testing`: they pass on right results and point at wrong ones."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusedloss
from fusedloss import info, verify
from fusedloss.cpu import sweep as cpu
from fusedloss.testing import Deviation, assert_matches_reference, deviations


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=False)


@pytest.fixture
def faulty_cpu_engine(monkeypatch):
    run = cpu.Sweep._compute

    def spoiled(self, *args):
        results = run(self, *args)
        last = list(results.values())[0]
        if last.dim() == 2:
            last[5, 2] *= 1.001
        return results

    monkeypatch.setattr(cpu.Sweep, "_compute", spoiled)


@pytest.mark.slow
def test_verify_covers_every_dtype_and_backend():
    result = python("-m", "fusedloss", "verify", "--json", "-k", "tukey", "--jobs", "2")
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["passed"] and len(report["results"]) == 12
    assert "[12/12] tukey_biweight" in result.stderr
    assert torch.cuda.is_available() or "interpreter" in report["note"]


@pytest.mark.slow
def test_verify_runs_in_a_download_of_the_repository(tmp_path):
    def links(folder, names):
        """What a zip file loses."""
        return [name for name in names if Path(folder, name).is_symlink()]

    for folder in ("fusedloss", "kernels"):
        shutil.copytree(Path(__file__).parents[2] / folder, tmp_path / folder, ignore=links)
    found = python("-c", "from fusedloss.kernels import launch; print(launch.__file__)", cwd=tmp_path)
    assert Path(found.stdout.strip()) == tmp_path / "kernels" / "launch.py"
    assert "12 of 12" in python("-m", "fusedloss", "verify", "-k", "cauchy", "--jobs", "1", cwd=tmp_path).stdout


def test_verify_fails_on_a_mismatch(faulty_cpu_engine, capsys):
    assert verify.main("mse", as_json=False, jobs=1) == 1
    assert "FAIL" in capsys.readouterr().out
    assert verify.main("no such loss", as_json=False) == 2


def test_verify_keeps_its_rows_past_an_error_and_an_interrupt(monkeypatch, capsys):
    outcomes = [[Deviation("value", 1e-7, 1e-5, (), 1.0, 1.0)], RuntimeError("no such kernel"), KeyboardInterrupt()]
    monkeypatch.setitem(verify.CHECKS, "mse", mock.Mock(side_effect=outcomes))
    assert verify.main("mse", as_json=True, jobs=1) == 1
    report = json.loads(capsys.readouterr().out)
    assert [row["passed"] for row in report["results"]] == [True, False] and report["unchecked"] == 10
    assert report["results"][1]["worst"] == "raised RuntimeError: no such kernel"


def test_an_interrupted_verify_has_not_passed(monkeypatch, capsys):
    monkeypatch.setitem(verify.CHECKS, "mse", mock.Mock(side_effect=KeyboardInterrupt))
    assert verify.main("mse", as_json=False, jobs=1) == 1
    assert "0 of 12 checks are within tolerance, and 12 did not run" in capsys.readouterr().out


def test_the_worst_mismatch_is_located(faulty_cpu_engine):
    with pytest.raises(AssertionError, match=r"gradient of y_pred at index \[5, 2\] is .* where the reference has"):
        assert_matches_reference(fusedloss.CauchyLoss(), *torch.randn(2, 8, 4))


def test_checking_leaves_gradients_alone():
    y_pred, loss = torch.randn(8, requires_grad=True), fusedloss.AdaptiveRobustLoss()
    found = deviations(loss, y_pred, torch.randn(8), None, torch.ones(8, requires_grad=True))
    assert [x.name.split()[-1] for x in found] == ["value", "y_pred", "weights", "latent_alpha", "latent_scale"]
    assert y_pred.grad is None and loss.latent_alpha.grad is None


@pytest.mark.parametrize(
    "loss",
    [
        fusedloss.TukeyBiweightLoss(1.1),
        fusedloss.BarronLoss(-torch.inf),
        fusedloss.CVaRLoss(0.2, "tukey", over="element"),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_no_false_alarm_at_thresholds_and_in_tails(loss):
    assert_matches_reference(loss, torch.randn(400_000) + 100, torch.randn(400_000) * 3 + 100)


def test_info_says_why():
    assert torch.__version__ in info.report()
    assert torch.cuda.is_available() or "torch sees no GPU" in info.report()


@pytest.mark.parametrize(
    ("programs", "named", "expected"),
    [
        (["cc"], None, "neither gcc nor clang is on PATH"),
        (["clang"], None, "found {}/clang"),
        (["clang", "gcc"], None, "found {}/gcc"),
        (["clang", "gcc"], "clang", "found {}/clang"),
        (["ccache", "gcc"], "ccache gcc", "CC is 'ccache gcc', which is not a program"),
        (["gcc"], None, "Python.h is missing"),
    ],
)
def test_info_looks_for_a_c_compiler_as_triton_does(programs, named, expected, tmp_path, monkeypatch):
    for name in programs + ["Python.h"] * ("Python.h" not in expected):
        (tmp_path / name).touch(mode=0o755)
    monkeypatch.setattr(info.sysconfig, "get_path", lambda *arguments: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", named) if named else monkeypatch.delenv("CC", raising=False)
    assert f"Triton needs one at run time on a GPU: {expected.format(tmp_path)}" in info.report()


def test_the_cpu_path_needs_no_triton_and_no_compiler():
    script = """
import sys
sys.modules["triton"] = None
import torch, fusedloss
x = torch.ones(4, 2, requires_grad=True)
for loss in (fusedloss.CauchyLoss(), fusedloss.AdaptiveRobustLoss(), fusedloss.CVaRLoss()):
    loss(x, x * 2).backward()
assert "torch._dynamo" not in sys.modules
fusedloss.CauchyLoss(backend="triton")(x, x)
"""
    assert "ValueError: backend='triton' on cpu needs Triton" in python("-c", script).stderr


def test_no_false_alarm_from_rounded_parameters_or_cancelling_weights():
    y_pred, target = torch.randn(2, 64, 3)
    assert_matches_reference(fusedloss.functional.quantile_loss, y_pred, target, 0.9999)
    weights = torch.tensor([1.0, -1.0]).repeat(32)
    assert_matches_reference(
        fusedloss.WeightedL1Loss("sum"), torch.zeros(64), torch.rand(64) * 1e-4 + 0.1, None, weights
    )


def test_a_slightly_wrong_value_of_a_steep_loss_is_caught(monkeypatch):
    total = cpu.total
    monkeypatch.setattr(cpu, "total", lambda terms: total(terms) * 1.001)
    with pytest.raises(AssertionError, match="value is"):
        assert_matches_reference(fusedloss.BarronLoss(20.0), torch.randn(64) * 10, torch.randn(64))


def test_checking_in_inference_mode():
    loss = fusedloss.CauchyLoss()
    with torch.inference_mode():
        assert all(found.passed for found in deviations(loss, *torch.randn(3, 8)))
