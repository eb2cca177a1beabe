"""A kernel that only multiplies and adds, to measure the rate of a device that does not tell it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from attn_tune.kernels.arguments import Arguments, Size, TensorArgument
from attn_tune.kernels.programs import Program

if TYPE_CHECKING:
    from attn_tune.kernels.dialects.dialect import Dialect

CHAINS, TURNS = 32, 512
OPERATIONS_EACH = 2 * CHAINS * TURNS


@dataclass(frozen=True)
class ArithmeticProbe(Program):
    @property
    def arguments(self) -> Arguments:
        return Arguments((TensorArgument("values", ("float32",), (Size("count"),), written=True),), {}, aligned=False)

    def emit(self, dialect: "Dialect") -> None:
        from attn_tune.kernels.emit import Expr, Local, let, loop
        from attn_tune.kernels.signatures.unpack import Unpacked

        given = Unpacked(self.arguments, dialect)
        values = given.memories["values"]

        def body(index: Expr) -> None:
            value, chains = let("value", values.load(index)), Local("chains", CHAINS)
            for chain in range(CHAINS):
                chains[chain] = value + float(chain)
            with loop("turn", TURNS):
                for chain in range(CHAINS):
                    chains[chain] = chains[chain] * value + value
            values.store(index, sum(chains.elements()))

        dialect.launch([dialect.elementwise(given.sizes["count"], dialect.device.units, body)])
