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


def _infix(symbol: str) -> Operator:
    return Operator(f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}")


def _unary(name: str, triton: str) -> Operator:
    return Operator(f"{{0}}.{name}()", f"{triton}({{0}})")


def _comparison(name: str, symbol: str) -> Operator:
    return Operator(f"ops.condition(torch.{name}, {{0}}, {{1}})", f"{{0}} {symbol} {{1}}", is_condition=True)


COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
OPERATORS = {
    "add": _infix("+"),
    "sub": _infix("-"),
    "mul": _infix("*"),
    "div": _infix("/"),
    # A division by what does not depend on the residual.
    "div_steady": Operator("{0} / {1}", "times_reciprocal({0}, {1})"),
    # Triton's own minus subtracts from 0, which loses the sign of a zero.
    "neg": Operator("-{0}", "{0} * -1.0"),
    "pow": Operator("{0}.pow({1})", "power({0}, {1})"),
    "abs": _unary("abs", "tl.abs"),
    "sign": _unary("sign", "sign_or_zero"),
    "sqrt": _unary("sqrt", "sqrt"),
    "rsqrt": _unary("rsqrt", "rsqrt"),
    "exp": _unary("exp", "tl.exp"),
    "expm1": Operator("ops.expm1({0})", "expm1({0})"),
    "log": _unary("log", "log"),
    "log1p": _unary("log1p", "log1p"),
    "tanh": _unary("tanh", "tanh"),
    "sigmoid": _unary("sigmoid", "sigmoid"),
    "erf": _unary("erf", "tl.erf"),
    "sin": _unary("sin", "sin"),
    "cos": _unary("cos", "cos"),
    "minimum": Operator("{0}.minimum({1})", "lesser({0}, {1})"),
    "maximum": Operator("{0}.maximum({1})", "greater({0}, {1})"),
    # These differ from the two above only in how autograd breaks a tie.
    "clamp_max": Operator("{0}.clamp_max({1})", "lesser({0}, {1})"),
    "clamp_min": Operator("{0}.clamp_min({1})", "greater({0}, {1})"),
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
    "times_sign": Operator("{0} * sign({1})", "times_sign({0}, {1})"),
}
