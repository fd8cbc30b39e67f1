"""The steps that are Python of ours. Each is a process: `python -m bench.gpu.tasks NAME KIND OUT JOBS`."""

import gc
import sys
import traceback
from functools import partial
from pathlib import Path

import torch

from fusedloss import parallel, selection, verify
from fusedloss.kernels import tuning

from .. import machine
from ..suite import catalog, report, session
from ..suite.cases import Case
from ..suite.contests import rival_of
from ..suite.measure import make_step, outputs, table_checksum
from . import sweep
from .journal import Journal, Row
from .steps import without_paths


def _verify(kind: str, journal: Journal, jobs: int) -> int:
    """`python -m fusedloss verify` for the kernels alone."""
    backends, note = verify.available_backends()
    print(note)
    checks = {check.name: check for check in verify.checks("" if kind == "gpu" else "mse", backends[-1:])}
    journal.plan("verify", checks)
    if kind == "gpu" and (problem := selection.library_problem()):
        # These would pass, by sorting in torch.
        journal.add(*(Row("verify", name, "failed", problem) for name in checks if "cvar" in name))
    for check, row in parallel.as_finished(verify.run, [checks[c] for c in journal.left("verify", [*checks])], jobs):
        figures = {"error and tolerance": [row.error, row.tolerance]}
        journal.add(Row("verify", check.name, "passed" if row.passed else "failed", without_paths(row.worst), figures))
    return int(journal.counts("verify")["failed"] > 0)


def _compile(kind: str, case: Case) -> None:
    """Leave a case's kernels, and torch.compile's, in the caches on disk."""
    # This import takes over a second, which the other steps are spared.
    from torch._inductor import config

    # Inductor picks among its kernels by timing them. A pick made on a GPU that is shared must not be kept.
    config.autotune_local_cache = False
    if kind == "gpu":
        # Hand the last case's memory back to the other processes.
        gc.collect()
        torch.cuda.empty_cache()
    try:
        contest = catalog.build(case, machine.device_for(kind))
        for name, loss in contest.contenders.items():
            if case.way == "compiled" or rival_of(name) in ("ours", "compiled"):
                outputs(loss, contest, case.upstream != "forward")
    except Exception:
        # The case will fail again when it is timed, and be reported then.
        traceback.print_exc()


def _time(name: str, kind: str, out: Path, jobs: int) -> int:
    """Compile or time the cases that have no result under the table now in use."""
    step, journal, saved = name.removeprefix("compile-"), Journal.at(out, kind), out / f"{kind}.json"
    every = list(catalog.select(kind, False))
    chosen = {"headline": catalog.headline(kind), "features": catalog.features(kind), "suite": every}[step]
    run = report.load(saved) if saved.exists() else report.Run(kind, {}, [], {})
    table = table_checksum(machine.device_for(kind))
    done = {result.case for result in run.results if result.table == table and not result.replay_fault}
    if name != step:
        # The slowest to compile go first.
        left = sorted((case for case in chosen if case not in done), key=lambda case: "compiled" not in case.rivals)
        for case, _ in parallel.as_finished(partial(_compile, kind), left, jobs):
            print(case.name)
        return 0

    rows = journal.items(step)
    for case in chosen:
        item = session.node_id(case)
        if (case in done) != (item in rows and rows[item].outcome == "passed"):
            journal.add(Row(step, item, "passed" if case in done else "pending"))
    suite = session.Suite(run._replace(machine=machine.describe(kind)), chosen, out)
    return session.run_cases(suite, "-p", "bench.gpu.recorder", f"--journal={journal.path}", f"--journal-step={step}")


def launched_cases(kind: str) -> list[Case]:
    """Each kernel with each kind of access, at a size that takes many programs. A rehearsal interprets two cases."""
    if kind == "gpu":
        return catalog.launched(2**19)
    return [case for case in catalog.launched(2**9) if case.name in ("masked-2p9-float32-odd", "adaptive-2p9-float32")]


def launch(kind: str, case: Case) -> None:
    """A hit, a miss and a step with no prediction: on the usual grid, and on one so small that each program loops."""
    device = machine.device_for(kind)
    usual = {name: {str(size): tuning.config_for(name, size, device) for size in (2, 4, 8)} for name in sweep.FORMULAS}
    small = {name: {size: c._replace(programs=5) for size, c in sizes.items()} for name, sizes in usual.items()}
    for table in (usual, small):
        with sweep.under(table):
            contest = catalog.build(case, device)
            ours = contest.contenders["ours"]
            (value,) = outputs(ours, contest, backward=False)
            if case.upstream == "forward":
                continue
            varying = make_step(ours, contest, "varying", value)
            for step in (make_step(ours, contest, "one", value), varying, varying):
                step()
    torch.get_device_module(device).synchronize()


def main(name: str, kind: str, out: Path, jobs: int) -> int:
    if name == "verify":
        return _verify(kind, Journal.at(out, kind), jobs)
    if name.endswith(("headline", "features", "suite")):
        return _time(name, kind, out, jobs)
    if name == "tune":
        return sweep.main(kind, out, jobs)
    for case, _ in parallel.as_finished(partial(launch, kind), launched_cases(kind), jobs):
        print(case.name)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])))
