"""Parameters that are given in a module's call, and replace its own for that call."""

from collections.abc import Mapping

from ..core.types import Value
from ..families import CAUCHY, Family


def applied(module: object, family: Family, own: tuple[Value, ...], given: Mapping[str, Value]) -> tuple[Value, ...]:
    """The values of the family's parameters for one call. They are checked later, with the call's other inputs."""
    names = [parameter.name for parameter in family.parameters]
    if family is CAUCHY and "scale" in given:
        if "c" in given:
            raise ValueError("scale is another name for c, so give only one of them in the call")
        given = {"c" if name == "scale" else name: value for name, value in given.items()}
    for name in given:
        if name not in names:
            known = f"the parameters of its loss are {', '.join(names)}" if names else "its loss has no parameters"
            raise TypeError(f"{type(module).__name__} got an unexpected keyword argument {name!r}; {known}")
    return tuple([given.get(name, value) for name, value in zip(names, own, strict=True)])
