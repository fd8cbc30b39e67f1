"""The selections under torch.compile, torch.export and vmap."""

import pytest
import torch

from fusedloss.features import ranking
from fusedloss.selection import Tail, Trim, select_torch

from .data import TAILS, WORST_5_PERCENT, Sorted, make_items, mask_items

select_operator = torch.ops.fusedloss.select_and_copy.default


def select_traced(items, count, tail):
    return ranking.rank(items, count, tail, sorts=False)[1:]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("selection", [select_torch, select_traced])
@pytest.mark.parametrize("tail, masked", [(TAILS[0], False), (TAILS[1], True), (TAILS[2], False)])
def test_one_compilation_serves_every_length(selection, tail, masked):
    compiled = torch.compile(selection, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (100, 2, 37, 20_000):
        items = kept = make_items("random", length).clone()
        count = None
        if masked:
            items, count, kept = mask_items(items, 0.7)
        with torch.compiler.set_stance("default" if length == 100 else "fail_on_recompile"):
            Sorted(kept).check(compiled(items, count, tail), tail)


def test_a_compiled_graph_reaches_the_cuda_library(standin):
    items = make_items("random", 100)
    result = torch.compile(select_traced, backend="aot_eager", fullgraph=True)(items, None, WORST_5_PERCENT)
    Sorted(items).check(result, WORST_5_PERCENT)
    assert standin.launches == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_operator_passes_opcheck(dtype):
    items, count, _ = mask_items(make_items("random", 100, dtype), 0.7)
    torch.library.opcheck(select_operator, (items, count, *ranking.arguments_for(Tail(0.1, None, True, True)), False))
    torch.library.opcheck(
        select_operator, (items.view(4, 25), None, *ranking.arguments_for(Trim(torch.tensor(0.1), 0.2)), True)
    )


def test_a_graph_exported_on_the_cpu_takes_any_length_and_needs_only_torch():
    class Worst(torch.nn.Module):
        def forward(self, items):
            return select_traced(items, None, WORST_5_PERCENT)

    program = torch.export.export(Worst(), (torch.zeros(10),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert "ops.fusedloss" not in program.graph_module.code
    items = make_items("random", 1031)
    Sorted(items).check(program.module()(items), WORST_5_PERCENT)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_vmap_selects_from_each_row(compiled, masked):
    rows = [mask_items(make_items(kind, 100), 0.7 if masked else 1) for kind in ("random", "saturated", "negative")]
    items, counts, kept = zip(*rows, strict=True)
    batched = torch.vmap(lambda row, count: select_traced(row, count if masked else None, WORST_5_PERCENT), (1, 0))
    if compiled:
        batched = torch.compile(batched, backend="aot_eager", fullgraph=True)
    for row, value, cut in zip(kept, *batched(torch.stack(items, dim=1), torch.stack(counts)), strict=True):
        Sorted(row).check((value.clone(), cut), WORST_5_PERCENT)
