"""Values as C source."""

from collections.abc import Iterable

LINE_BYTES = 1024
ESCAPES = [f"\\{byte:03o}" for byte in range(256)]


def c_string(data: bytes | str) -> str:
    """Every byte is escaped, so any text stays text."""
    data = data.encode() if isinstance(data, str) else data
    lines = (data[start : start + LINE_BYTES] for start in range(0, len(data) or 1, LINE_BYTES))
    return "\n".join(f'"{"".join(ESCAPES[byte] for byte in line)}"' for line in lines)


def c_bytes(name: str, data: bytes) -> str:
    return f"const char {name}[] __attribute__((aligned(64))) =\n{c_string(data)};\n"


def c_braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def c_array(declaration: str, entries: Iterable[object]) -> str:
    return f"static {declaration}[] = {{\n" + "".join(f"  {entry},\n" for entry in entries) + "};\n"


def c_defines(**values: object) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in values.items())
