"""A pytest plugin that enters each test in the journal as it ends, and leaves out those that have an outcome there."""

from collections.abc import Generator
from pathlib import Path

import pytest

from .journal import Journal, Row
from .steps import without_paths


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="the journal's file")
    parser.addoption("--journal-step", help="the step that these tests belong to")


def _journal(config: pytest.Config) -> tuple[Journal, str]:
    return Journal(config.getoption("journal")), config.getoption("journal_step")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    journal, step = _journal(config)
    by_name = {item.nodeid: item for item in items}
    # Every xdist worker collects the same tests, and all have done so before the first one runs.
    if getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0":
        journal.plan(step, by_name)
    items[:] = [by_name[name] for name in journal.left(step, list(by_name))]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    journal, step = _journal(item.config)
    journal.add(Row(step, item.nodeid, "started"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" or not report.passed:
        journal, step = _journal(item.config)
        detail = without_paths(call.excinfo.exconly()) if call.excinfo else ""
        journal.add(Row(step, item.nodeid, report.outcome, detail[:1000]))
    return report


def pytest_sessionfinish(session: pytest.Session) -> None:
    journal, step = _journal(session.config)
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and journal.items(step):
        session.exitstatus = pytest.ExitCode.OK
