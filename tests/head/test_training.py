"""A head among autograd's and torch's other machinery."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedloss
from bench.suite.timing import weigh
from fusedloss.features.head import chunks
from fusedloss.functional import linear_loss

from .calls import assert_same, check, draw, in_chunks, results, unfused, variables

SHAPE = (22, 20)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def rich(dtype=torch.float64, shape=SHAPE):
    """A call in which all that can want a gradient does."""
    call = draw(shape, dtype, mask=shape, weights=shape[:1])
    call["target"].requires_grad_(), call["weights"].requires_grad_()
    return call


def adaptive(**options):
    return fusedloss.AdaptiveRobustLoss(0.8, shape=(1, 20), **options).double()


def test_retain_graph(engine, device):
    call, loss = rich(), adaptive(backend=engine)
    value, inputs = linear_loss(**call, loss=loss), variables(call, loss)
    found = [torch.autograd.grad(value * upstream, inputs, retain_graph=True) for upstream in (2, 2)]
    assert all(map(torch.equal, *found))
    assert_same(found[0], results(unfused, call, loss, 2.0)[1:])


def test_a_freed_graph_and_a_changed_input_raise_as_in_torch():
    call = draw()
    value = linear_loss(**call, loss=fusedloss.CauchyLoss())
    value.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        value.backward()
    value = linear_loss(**call, loss=fusedloss.CauchyLoss())
    call["target"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_gradients_accumulate_over_micro_batches():
    call, loss = draw((44, 20)), fusedloss.CauchyLoss()
    halves = zip(call["hidden"].chunk(2), call["target"].chunk(2), strict=True)
    for value in [linear_loss(h, call["weight"], call["bias"], t, loss, normalize=44 * 20) for h, t in halves]:
        value.mul_(3).backward()
    assert_same([x.grad for x in variables(call, loss)], results(unfused, call, loss, 3.0)[1:])


def saving_products():
    def policy(context, function, *args, **kwargs):
        is_product = function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "hooks": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": saving_products},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(kind, engine, device):
    call, loss = rich(), adaptive(backend=engine)

    def run(hidden):
        return linear_loss(**call | {"hidden": hidden * 1}, loss=loss)

    with in_chunks():
        value = checkpoint(run, call["hidden"], **CHECKPOINTS[kind])
    (3 * value).backward()
    assert_same([x.grad for x in variables(call, loss)], results(unfused, call, loss, 3.0)[1:])


def test_a_hook_that_rounds_saved_tensors_does_not_round_the_count():
    call = {name: x.detach().bfloat16().float().requires_grad_(x.requires_grad) for name, x in draw().items()}
    call["mask"] = torch.arange(440).view(SHAPE) < 257
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float()):
        found = results(linear_loss, call, fusedloss.CauchyLoss())
    assert_same(found, results(unfused, call, fusedloss.CauchyLoss()))


def second_derivatives(function, call, loss):
    inputs = variables(call, loss)
    gradients = torch.autograd.grad(function(**call, loss=loss) ** 2, inputs, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), inputs)


def test_second_derivatives():
    call, loss = rich(), adaptive()
    assert_same(second_derivatives(linear_loss, call, loss), second_derivatives(unfused, call, loss), 1e-10)


def test_a_batch_of_upstream_gradients():
    call, loss, upstream = rich(), adaptive(), torch.tensor([1.0, -2.0]).double()
    found, expected = (
        torch.autograd.grad(f(**call, loss=loss), variables(call, loss), upstream, is_grads_batched=True)
        for f in (linear_loss, unfused)
    )
    assert_same(found, expected)


def test_torch_func():
    call, loss = draw((2, *SHAPE), mask=(2, *SHAPE)), fusedloss.CauchyLoss()

    def transformed(function):
        def of(weight, hidden, target, mask):
            return function(hidden, weight, call["bias"], target, loss, mask)

        data = call["hidden"], call["target"], call["mask"]
        each = torch.vmap(torch.func.grad(of), (None, 0, 0, 0))(call["weight"], *data)
        return each, *torch.func.jvp(lambda weight: of(weight, *data), (call["weight"],), (call["weight"],))

    assert_same(transformed(linear_loss), transformed(unfused))


def test_the_reference_backend():
    call, loss = rich(), adaptive(backend="torch")
    with fusedloss.explain() as calls:
        found = results(linear_loss, call, loss)
    assert [call.engine for call in calls] == ["reference"]
    assert_same(found, results(unfused, call, loss))


def test_explain_shows_one_entry(engine, device):
    with fusedloss.explain() as calls:
        results(linear_loss, rich(torch.float32), fusedloss.CauchyLoss(backend=engine))
    assert calls == [("linear_cauchy", SHAPE, torch.float32, "cpu" if engine == "auto" else "triton", "")]


@pytest.mark.parametrize("name", ["hidden", "target"])
def test_a_subclass_runs_in_chunks_and_keeps_its_class(name):
    class Tagged(torch.Tensor):
        pass

    call = draw()
    call[name] = call[name].detach().as_subclass(Tagged).requires_grad_()
    assert type(check(call, fusedloss.CauchyLoss())[0]) is Tagged


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_torch_s_own_operators(strict):
    head, call = fusedloss.LinearLoss(3, 20, fusedloss.CauchyLoss()), draw(dtype=torch.float32, mask=SHAPE)
    data = call["hidden"].detach(), call["target"], call["mask"]
    program = torch.export.export(head, data, strict=strict)
    assert not [node for node in program.graph.nodes if "fusedloss" in str(node.target)]
    assert_same([program.module()(*data)], [head(*data)])


compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("normalize", ["weights", "numel", 5.0])
def test_compile(normalize, engine, device):
    call, loss = rich(), adaptive(normalize=normalize, backend=engine)
    assert_same(results(compiled(linear_loss), call, loss, 3.0), results(unfused, call, loss, 3.0), 1e-10)


def test_compile_once_for_any_number_of_rows():
    function, loss = compiled(linear_loss, dynamic=True), fusedloss.CauchyLoss(0.7)
    for rows, stance in ((30, "default"), (53, "fail_on_recompile")):
        call = draw((rows, 20))
        with torch.compiler.set_stance(stance):
            found = results(function, call, loss)
        assert_same(found, results(unfused, call, loss))


def test_compile_with_rows_that_depend_on_the_data():
    def picked(function):
        def run(hidden, weight, bias, target, loss, rows):
            index = rows.nonzero()[:, 0]
            return function(hidden[index], weight, bias, target[index], loss)

        return run

    call, loss, function = draw((40, 20)), fusedloss.CauchyLoss(), compiled(picked(linear_loss))
    for count in (35, 1, 0):
        call["rows"] = torch.arange(40) < count
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            found = results(function, call, loss)
        assert_same(found, results(picked(unfused), call, loss))


@pytest.mark.parametrize("name", ["tied", "learned denominator", "custom", "checkpointed"])
def test_compile_with(name):
    call, loss, function = draw((22, 22), mask=(22,)), fusedloss.CauchyLoss(), linear_loss
    if name == "tied":
        call["weight"] = call["hidden"]
    elif name == "learned denominator":
        call["normalize"] = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    elif name == "custom":
        loss = fusedloss.CustomLoss(
            lambda r, c: (c * r).tanh().square(), c=torch.nn.Parameter(torch.tensor(0.3).double())
        )
    else:
        function = functools.partial(checkpoint, linear_loss, use_reentrant=False)
    with torch.profiler.profile() as trace:
        found = results(compiled(lambda **call: function(**call)), call, loss, 3.0)
    assert any(event.name.startswith("fusedloss::linear_") for event in trace.events())
    assert_same(found, results(unfused, call, loss, 3.0))


def test_compile_under_autocast_and_without_gradients():
    call, loss = draw(dtype=torch.float32), fusedloss.WeightedHuberLoss(reduction="sum")
    with torch.autocast("cpu", torch.bfloat16):
        expected = results(linear_loss, call, loss)
        assert_same(results(compiled(linear_loss), call, loss), expected)
        with torch.no_grad():
            assert_same([compiled(linear_loss)(**call, loss=loss)], expected[:1])


def test_a_compiled_graph_that_is_retained():
    call, loss = rich(), fusedloss.CauchyLoss()
    value = compiled(linear_loss)(**call, loss=loss)
    for upstream in (2.0, 3.0):
        found = torch.autograd.grad(value * upstream, variables(call, loss), retain_graph=True)
        assert_same(found, results(unfused, call, loss, upstream)[1:], 1e-10)


@pytest.mark.slow
def test_inductor_keeps_the_chunks():
    model = torch.nn.ModuleList([torch.nn.Linear(8, 8), fusedloss.LinearLoss(8, 512, fusedloss.CauchyLoss())])
    x, target, mask = torch.randn(512, 8), torch.randn(512, 512), torch.rand(512) < 0.8

    def forward(x, target, mask):
        return 3 * model[1](model[0](x).tanh(), target, mask)

    def step(function):
        return torch.autograd.grad(function(x, target, mask), list(model.parameters()))

    with chunks.trying(2**12):
        function = torch.compile(forward, fullgraph=True)
        assert_same(step(function), step(forward))
        assert weigh(lambda: step(function), x.device)[1].peak < target.nbytes / 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_on_a_gpu_the_host_never_waits_and_a_capture_replays(dtype):
    with torch.device("cuda"), chunks.trying(2**18), torch.cuda.stream(torch.cuda.Stream()):
        call, loss = draw((1100, 1300), dtype, 16, mask=(1100, 1300), weights=(1100,)), fusedloss.CauchyLoss()
        check(call, loss, upstream=2.0**15)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results(linear_loss, call, loss, 2.0**15)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            found = results(linear_loss, call, loss, 2.0**15)
        call["target"].add_(1)
        graph.replay()
        assert_same(found, results(unfused, call, loss, 2.0**15))
