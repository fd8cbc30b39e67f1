"""The sweep installs only what is faster and sound, and a table applies only to the GPU that it was measured on."""

import os
import subprocess
import sys

import pytest
import torch
from fusedloss.kernels.tuning import Config

from bench import machine
from bench.analysis import offline
from bench.gpu import sweep
from bench.gpu.journal import Journal
from bench.suite.timing import Timing
from fusedloss import functional
from fusedloss.kernels import tuning

CPU = torch.device("cpu")
DEFAULT = sweep.Trial("huber", 2, tuning.default_for("huber", 2))
FAST, SLOW = Timing(89, 90, 91), Timing(99, 100, 101)


def test_a_table_applies_only_to_its_gpu_and_its_entries(monkeypatch):
    config = Config(256, 2, 77)
    monkeypatch.setattr(tuning, "TUNED", {"NVIDIA H100": {"huber": {"2": config}}})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: ["NVIDIA H100", "NVIDIA H200"][device.index])
    h100, h200 = torch.device("cuda", 0), torch.device("cuda", 1)
    assert tuning.config_for("huber", 2, h100) == config
    for formula, itemsize, device in (("huber", 2, h200), ("huber", 2, CPU), ("huber", 4, h100), ("mse", 2, h100)):
        assert tuning.config_for(formula, itemsize, device) == tuning.default_for(formula, itemsize)
    with tuning.trying({}):
        assert tuning.config_for("huber", 2, h100) == DEFAULT.config


def test_each_candidate_runs_under_its_own_config():
    def warps():
        x = torch.ones(2**16)
        return offline.launches_of(lambda: functional.huber_loss(x, x, backend="triton"))[0].resources.warps

    usual = warps()
    for tried in (1, 16):
        with sweep.under({"huber": {"4": Config(2048, tried, 8)}}):
            assert warps() == tried
    assert warps() == usual


def test_a_win_must_be_beyond_the_noise():
    assert not sweep.beats({"new": Timing(93, 95, 99), "old": Timing(98, 100, 102)}, "new", "old")
    assert sweep.beats({"new": Timing(93, 95, 96), "old": Timing(98, 100, 102)}, "new", "old")


@pytest.mark.slow
def test_a_candidate_that_spills_is_rejected():
    script = """
from bench.gpu.sweep import *
print(*examine("rehearsal", ["masked"], Trial("huber", 4, tuning.Config(2**15, 32, 2))))
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.startswith("rejected masked: spills"), result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="it rehearses in the interpreter")
@pytest.mark.parametrize(
    ("flaw", "installed"),
    [
        (None, True),
        ("wrong with a mask", False),
        ("wrong when transposed", False),
        ("lucky once", False),
        ("slow with a mask", False),
    ],
)
def test_a_winner_is_installed_only_after_its_retest(flaw, installed, tmp_path, monkeypatch):
    (candidate,) = sweep.tilings(DEFAULT, "rehearsal")
    winner, races, check = candidate.config._replace(programs=2), [], sweep.assert_matches_reference

    def race(trials, layout, kind):
        races.append(layout)
        loses = (flaw == "lucky once" and len(races) > 1) or (flaw == "slow with a mask" and layout == "masked")
        return {t.config: FAST if (t.config == winner) != loses else SLOW for t in trials}

    def flawed(module, y_pred, target, *rest, upstream):
        assert not (flaw == "wrong with a mask" and rest)
        assert not (flaw == "wrong when transposed" and not target.is_contiguous())
        if flaw is None:
            check(module, y_pred, target, *rest, upstream=upstream)

    monkeypatch.setattr(sweep, "_race", race)
    monkeypatch.setattr(sweep, "assert_matches_reference", flawed)
    assert sweep.main("rehearsal", tmp_path, 1) == 0
    table = tuning.read_tuned(tmp_path / "rehearsal-tuned.json")[machine.name("rehearsal")]
    assert table == ({"huber": {"2": winner}} if installed else {})
    assert Journal.at(tmp_path, "rehearsal").counts("tune")["failed"] == ("wrong" in str(flaw))

    # A resumed sweep has nothing left to time, and comes to the same table.
    monkeypatch.setattr(sweep, "_race", None)
    assert sweep.main("rehearsal", tmp_path, 1) == 0
    assert tuning.read_tuned(tmp_path / "rehearsal-tuned.json")[machine.name("rehearsal")] == table
