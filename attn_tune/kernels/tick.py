"""The one-element kernel of the timing protocol."""

from attn_tune.kernels.dialects.dialect import Dialect, Launch
from attn_tune.kernels.programs import Tick
from attn_tune.kernels.signatures.unpack import Unpacked


def emit_tick(program: Tick, dialect: Dialect) -> None:
    given = Unpacked(program.arguments, dialect)
    count = given.memories["count"]
    dialect.launch([Launch(1, 1, lambda _: count.store(0, count.load(0) + 1), overlaps=False)])
