"""`python -m bench`: its allocators, filters and picture, and what it says when it cannot run."""

import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from bench import __main__ as entry
from bench import machine
from bench.suite import catalog, command, plot, report, session
from bench.suite.cases import Case

from .test_suite import result_of

MACHINE = {"hardware": "Abacus", "versions": "1"}


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command in this process. Each case takes `seconds`, or fails if that is None."""
    # pytest-benchmark switches itself off where it sees this.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr(machine, "describe", lambda kind: MACHINE)
    monkeypatch.setattr(plot, "save", mock.Mock())
    monkeypatch.setattr(catalog, "build", mock.Mock())
    monkeypatch.setattr(session.gc, "collect", mock.Mock())
    monkeypatch.setattr(command, "process_with", lambda allocator: ThreadPoolExecutor(1))

    def run(keyword, seconds=1.0, keep=None):
        monkeypatch.setattr(session, "measure", lambda case, *rest: result_of(case, ours=+seconds))
        return command.main("cpu", tmp_path, False, keyword, 1e9, keep)

    return run


def saved_times(folder):
    return {result.case.name: result.timings["ours"].median for result in report.load(folder / "cpu.json").results}


def test_some_rows_are_measured_again_and_the_rest_kept(bench, tmp_path):
    assert bench("tukey_biweight-2p24 and not custom and not compiled") == 0
    assert bench("tukey_biweight-2p24 and not custom and glibc", 2.0, keep=tmp_path) == 0
    both = {"tukey_biweight-2p24-float32": 1.0, "tukey_biweight-2p24-float32-glibc": 2.0}
    assert saved_times(tmp_path) == both
    page = (tmp_path / "cpu.md").read_text()
    assert page.index("| 2.50× | 1 of 1 measured | 100.00× |") < page.index("| 5.00× | 1 of 1 measured | 50.00× |")
    assert "barron" not in page

    assert bench("no_such_loss") == pytest.ExitCode.NO_TESTS_COLLECTED
    with mock.patch.object(machine, "describe", lambda kind: MACHINE | {"hardware": "Slide rule"}):
        assert bench("cauchy", keep=tmp_path) == pytest.ExitCode.USAGE_ERROR
    assert saved_times(tmp_path) == both

    assert bench("tukey_biweight-2p24 and not custom and glibc", None, keep=tmp_path) == 1
    assert saved_times(tmp_path) == {"tukey_biweight-2p24-float32": 1.0}


@pytest.mark.parametrize(("allocator", "setting"), [("mapped", "0"), ("glibc", None)])
def test_a_process_starts_with_its_own_allocator(allocator, setting):
    with mock.patch.dict(os.environ, MALLOC_MMAP_MAX_="7"), command.process_with(allocator) as process:
        assert process.submit(os.getenv, "MALLOC_MMAP_MAX_").result() == setting


@pytest.mark.parametrize("whole", [True, False])
def test_the_picture_shows_what_was_measured(whole):
    chosen = catalog.select("cpu", False) if whole else [Case("l1", 256), Case("depth", 4096, "bfloat16")]
    figure = plot.draw(report.Run("cpu", MACHINE, [result_of(case, ours=1.0) for case in chosen], {}))
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == (list(plot.SHOWN.values()) if whole else [case.name for case in chosen])
    assert all(axes.has_data() for axes in figure.axes)
    assert ("torch.compile" in [text.get_text() for text in figure.legends[0].get_texts()]) == whole


def test_without_its_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench"])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "scipy" else name)
    with pytest.raises(SystemExit, match="2"):
        entry.main()
    assert capsys.readouterr().err == 'This needs scipy. Install with: pip install -e ".[bench]"\n'


@pytest.mark.parametrize("text", [None, "", '{"results": [{"case": {"age": 1}}]}'])
def test_keep_refuses_a_folder_with_no_readable_run(text, bench, tmp_path, capsys):
    if text is not None:
        (tmp_path / "cpu.json").write_text(text)
    assert bench("cauchy", keep=tmp_path) == pytest.ExitCode.USAGE_ERROR
    assert capsys.readouterr().err.startswith("--keep")
