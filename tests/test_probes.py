"""Pins each private torch name that the package uses to the behaviour it relies on."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from fusedloss.core import probes

X = torch.ones(2)


def seen_under(run, probe):
    """What `probe` says of the argument of a function that `run` calls."""
    seen = []
    run(lambda x: (seen.append(probe(x)), x.sum())[1])
    return seen[0]


def test_is_eager():
    def eager(_):
        return probes.is_eager()

    assert probes.is_eager()
    assert not seen_under(lambda f: torch.func.grad(f)(X), eager)
    assert not seen_under(lambda f: make_fx(f)(X), eager)
    if hasattr(torch.jit, "trace"):
        assert not seen_under(lambda f: torch.jit.trace(f, X, check_trace=False), eager)
    assert not seen_under(lambda f: torch.compile(f, backend="eager", fullgraph=True)(X), eager)
    for context, expected in (
        (forward_ad.dual_level(), False),
        (FakeTensorMode(), False),
        (FlopCounterMode(display=False), True),
    ):
        with context:
            assert probes.is_eager() == expected


def test_is_traced():
    def traced(_):
        return probes.is_traced()

    assert not probes.is_traced() and not seen_under(lambda f: torch.func.grad(f)(X), traced)
    assert seen_under(lambda f: make_fx(f)(X), traced)
    assert seen_under(lambda f: torch.compile(f, backend="eager", fullgraph=True)(X), traced)


def test_transform_depth():
    assert probes.transform_depth() == 0
    assert seen_under(lambda f: torch.func.vmap(torch.func.grad(f))(X), lambda _: probes.transform_depth()) == 2


def test_is_recorded():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x * probes.is_recorded()

    assert not Probe()(X).any() and not torch.compile(Probe(), backend="eager", fullgraph=True)(X).any()
    assert all(torch.export.export(Probe(), (X,), strict=strict).module()(X).all() for strict in (False, True))


def test_is_plain():
    assert probes.is_plain(X) and probes.is_plain(torch.nn.Parameter(X))
    assert not probes.is_plain(torch.complex(X, X).conj().imag)
    assert not seen_under(lambda f: torch.func.vmap(f)(X), probes.is_plain)
    leaf, seen = X.clone().requires_grad_(), []
    leaf.register_hook(lambda upstream: seen.append(probes.is_plain(upstream)))
    torch.autograd.grad(leaf.sgn().sum(), leaf)
    torch.autograd.grad(leaf * 2, leaf, torch.eye(2), is_grads_batched=True)
    assert seen == [False, False]


def test_has_saved_tensor_hooks():
    assert not probes.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert probes.has_saved_tensor_hooks() and not probes.may_cache_operations()
        with FlopCounterMode(display=False):
            assert probes.may_cache_operations()


def test_nested_forward_ad():
    with forward_ad.dual_level(), torch.inference_mode(False), forward_ad._set_fwd_grad_enabled(False):
        with probes.nested_forward_ad():
            assert forward_ad.unpack_dual(forward_ad.make_dual(X, X) * 2).tangent.tolist() == [2, 2]


def test_eager_apply():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, upstream: 5 * upstream)

    leaf = X.clone().requires_grad_()
    value = probes.eager_apply(Doubled)(leaf)
    value.sum().backward()
    assert (value.tolist(), leaf.grad.tolist()) == ([2, 2], [5, 5])


def test_never_compiled():
    def below(x):
        return x + torch.compiler.is_compiling()

    inner = probes.never_compiled(lambda x: below(x) + torch.compiler.is_compiling())
    for _ in range(2):
        assert torch.compile(lambda x: inner(x) + torch.compiler.is_compiling(), backend="eager")(X).tolist() == [2, 2]
        torch.compiler.reset()


def test_has_forward_hooks():
    module = torch.nn.Identity()
    for register in (module.register_forward_pre_hook, module.register_forward_hook):
        assert not probes.has_forward_hooks(module)
        with register(lambda *_: None):
            assert probes.has_forward_hooks(module)


def test_uncached_hides_operators_only_from_a_mode_beside_saved_tensor_hooks():
    def counted():
        with FlopCounterMode(display=False) as counter, probes.uncached():
            X[:, None] @ X[None]
        return counter.get_total_flops()

    assert counted() > 0
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert counted() == 0


def test_a_dispatch_mode_sees_operators_and_is_left_unwrapped():
    seen = []

    class Mode(probes.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args)

    with Mode():
        X.exp()
    assert seen == [torch.ops.aten.exp.default] and isinstance(seen[0], probes.Overload)
    # torch's wrapper imports the compiler when it is first called.
    assert not hasattr(Mode.__torch_dispatch__, "__wrapped__")
