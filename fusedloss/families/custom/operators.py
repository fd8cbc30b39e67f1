"""The operators that a user's ρ is made of, each as a line of torch and a line of Triton.

Most have the name of the ATen operator that they stand for. The torch lines can use what `source.py` imports for them,
and the Triton lines what `kernels/custom.py` has. A value is either a number or a condition.
"""

from typing import NamedTuple


class Operator(NamedTuple):
    torch: str
    triton: str
    # How many of the first operands are conditions.
    conditions: int = 0
    is_condition: bool = False
    # Whether the torch line is a call that takes `out=`.
    has_out: bool = False


def _binary(name: str, triton: str) -> Operator:
    return Operator(f"torch.{name}({{0}}, {{1}})", triton, has_out=True)


def _unary(name: str, triton: str) -> Operator:
    return Operator(f"torch.{name}({{0}})", triton, has_out=True)


def _comparison(name: str, symbol: str) -> Operator:
    return Operator(f"ops.condition(torch.{name}, {{0}}, {{1}})", f"{{0}} {symbol} {{1}}", is_condition=True)


COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
OPERATORS = {
    "add": _binary("add", "{0} + {1}"),
    "sub": _binary("sub", "{0} - {1}"),
    "mul": _binary("mul", "{0} * {1}"),
    "div": _binary("div", "{0} / {1}"),
    # A division by what does not depend on the residual.
    "div_steady": _binary("div", "times_reciprocal({0}, {1})"),
    # Triton's own minus subtracts from 0, which loses the sign of a zero.
    "neg": _unary("neg", "{0} * -1.0"),
    "pow": _binary("pow", "power({0}, {1})"),
    "abs": _unary("abs", "tl.abs({0})"),
    "sign": _unary("sign", "sign_or_zero({0})"),
    "sqrt": _unary("sqrt", "sqrt({0})"),
    "rsqrt": _unary("rsqrt", "rsqrt({0})"),
    "exp": _unary("exp", "tl.exp({0})"),
    "expm1": Operator("ops.expm1({0})", "expm1({0})"),
    "log": _unary("log", "log({0})"),
    "log1p": _unary("log1p", "log1p({0})"),
    "tanh": _unary("tanh", "tanh({0})"),
    "sigmoid": _unary("sigmoid", "sigmoid({0})"),
    "erf": _unary("erf", "tl.erf({0})"),
    "sin": _unary("sin", "sin({0})"),
    "cos": _unary("cos", "cos({0})"),
    "minimum": _binary("minimum", "lesser({0}, {1})"),
    "maximum": _binary("maximum", "greater({0}, {1})"),
    # These differ from the two above only in how autograd breaks a tie.
    "clamp_max": _binary("clamp_max", "lesser({0}, {1})"),
    "clamp_min": _binary("clamp_min", "greater({0}, {1})"),
    "detach": Operator("{0}.detach()", "{0}"),
    **{name: _comparison(name, symbol) for name, symbol in COMPARISONS.items()},
    # Triton's interpreter cannot broadcast a scalar comparison under `&`, `|` or `^`.
    "logical_and": Operator("{0} & {1}", "tl.where({0}, {1}, False)", 2, True),
    "logical_or": Operator("{0} | {1}", "tl.where({0}, True, {1})", 2, True),
    "logical_xor": Operator("{0} ^ {1}", "tl.where({0}, tl.where({1}, False, True), {1})", 2, True),
    "logical_not": Operator("{0} ^ True", "tl.where({0}, False, True)", 1, True),
    "where": Operator("ops.choose({0}, {1}, {2})", "tl.where({0}, {1}, {2})", 1),
    # A condition as 0 or 1.
    "number": Operator("{0}.to(r.dtype)", "tl.where({0}, 1.0, 0.0).to(r.dtype)", 1),
    # The first operand times the sign of the second, where the sign of NaN is NaN.
    "times_sign": Operator("{0} * ops.sign({1})", "times_sign({0}, {1})"),
}
