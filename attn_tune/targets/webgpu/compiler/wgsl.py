"""TVM's WGSL, in the form that browsers compile quickly."""

import re
from collections import Counter

HEADING = re.compile(r"^// Function: (\w+)\n//-+\n// Function: \1\n//-+\n", re.MULTILINE)
LONE_ARRAY, FIRST_ELEMENT = re.compile(r"var (\w+) : array<(.+), 1>;"), re.compile(r"\b(\w+)\[0i\]")
ASSIGNED = re.compile(r"^ *(\w+) = ", re.MULTILINE)
DECLARED_AND_ASSIGNED = re.compile(r"var (\w+) : (\S+);\n *\1 = ")


def kernel_sources(source: str) -> dict[str, str]:
    """By name, from the source of a whole module."""
    _, *parts = HEADING.split(source)
    return dict(zip(parts[::2], map(_simplified, parts[1::2]), strict=True))


def _simplified(source: str) -> str:
    """TIR's variables are arrays of one element, which become scalars, and conditions lose their short circuits.

    A browser makes a branch of each of those, and SwiftShader then takes minutes to compile a kernel with sink tokens.
    """
    source = source.replace(" && ", " & ").replace(" || ", " | ")
    names = {name for name, _ in LONE_ARRAY.findall(source)}
    source = FIRST_ELEMENT.sub(lambda x: x[1] if x[1] in names else x[0], LONE_ARRAY.sub(r"var \1 : \2;", source))
    stores = Counter(ASSIGNED.findall(source))
    return DECLARED_AND_ASSIGNED.sub(lambda x: f"{'let' if stores[x[1]] == 1 else 'var'} {x[1]} : {x[2]} = ", source)
