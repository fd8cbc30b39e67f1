"""Each example runs, draws its picture and shows what it claims."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def picture(tmp_path, capsys):
    path = tmp_path / "picture.png"
    yield str(path)
    assert path.read_bytes().startswith(b"\x89PNG")
    assert f"Wrote {path}\n" in capsys.readouterr().out


def example(name):
    return importlib.import_module(f"examples.{name}")


def test_corrupted_labels(picture):
    errors = example("corrupted_labels").main(picture)
    assert max(errors[name] for name in ("L1", "Huber", "Cauchy", "Tukey")) < errors["MSE"] / 2
    assert errors["Tukey"] < 1.1 * errors["MSE, clean labels"]


def test_any_units(picture):
    errors = example("any_units").main(picture)
    for name in ("Tukey, self-scaling", "Trimmed"):
        assert errors[name][1000] == pytest.approx(errors[name][1], rel=0.01)
        assert errors[name][1] < min(errors["MSE"][1] / 2, 1.1 * errors["MSE, clean labels"][1])
    assert errors["Tukey, fixed c"][1000] > 2 * errors["Tukey, fixed c"][1]


def test_warm_up(picture):
    errors = example("warm_up").main(picture)
    assert errors["Huber, then Tukey"] < errors["Huber"] / 2 < errors["Tukey from cold"] / 10


def test_adaptive_shape(picture):
    script = example("adaptive_shape")
    learned = script.main(picture)
    for name, (alpha, scale) in script.NOISES.items():
        assert learned[name][0] == pytest.approx(alpha, abs=0.15)
        assert learned[name][1] == pytest.approx(scale, rel=0.1)


def test_worst_case(picture):
    errors = example("worst_case").main(picture)
    assert errors["CVaR"]["tail"] < 0.8 * errors["MSE"]["tail"]
    assert errors["CVaR"]["largest"] < 0.8 * errors["MSE"]["largest"]
    assert errors["CVaR"]["mean"] > errors["MSE"]["mean"]


@pytest.mark.slow
def test_distributed(picture):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", ROOT / "examples" / "distributed.py", "--out", picture],
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    distances = dict(line.split() for line in result.stdout.splitlines() if line.startswith("group="))
    assert float(distances["group=WORLD"]) < 1e-5
    assert float(distances["group=None"]) > 1e-2
