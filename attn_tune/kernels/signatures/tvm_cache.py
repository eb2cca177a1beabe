"""The signature with which TVM's PagedKVCache calls its decode kernel.

Pages are [pages, 2, kv_heads, page_size, dim], listed in CSR form with the length of each sequence's last page. The
log-sum-exp is in base 2, and -50000 for an empty row. The signature has no scratch, so sequences are not split.
"""

from dataclasses import replace

from attn_tune.kernels.arguments import BATCH, OFFSETS, PAGES, Arguments, Size, TensorArgument
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import Expr, require, select, when
from attn_tune.kernels.family import Tiling
from attn_tune.kernels.pieces.access import Access, LogSumExp
from attn_tune.kernels.pieces.keys import PagedKeys
from attn_tune.kernels.pieces.queries import Queries
from attn_tune.kernels.signatures.function import launches_of
from attn_tune.kernels.signatures.native import by_token_and_head
from attn_tune.kernels.signatures.unpack import Unpacked
from attn_tune.problem.spec import Spec

EMPTY_LSE = -50000.0


def _arguments(spec: Spec) -> Arguments:
    floats, integers, rows = (spec.dtype,), ("int32",), (BATCH, spec.q_heads, spec.head_dim)
    tensors = (
        TensorArgument("q", floats, rows, rows=True),
        TensorArgument("pages", floats, (PAGES, 2, spec.kv_heads, spec.page_size, spec.head_dim), rows=True),
        TensorArgument("page_indptr", integers, (OFFSETS,)),
        TensorArgument("page_values", integers, (Size("listed_pages"),)),
        TensorArgument("last_page_lens", integers, (BATCH,)),
        TensorArgument("k_rope_offsets", integers, (BATCH,)),
        TensorArgument("q_rope_positions", integers, (BATCH,)),
        TensorArgument("out", floats, rows, rows=True, written=True),
        TensorArgument("lse", ("float32",), rows[:2], written=True),
    )
    scalars = {"rotary_mode": "int32", "rope_scale": "float32", "rope_theta": "float32", "sm_scale": "float32"}
    return Arguments(tensors, scalars, spec.aligned)


def emit_paged_decode(tiling: Tiling, dialect: Dialect) -> None:
    spec = tiling.spec
    given = Unpacked(_arguments(spec), dialect)
    require(given.scalars["rotary_mode"] == 0, "this kernel takes keys that are already rotated: rotary_mode must be 0")
    pages, batch, listed = given.memories["pages"], given.sizes["batch"], given.sizes["listed_pages"]
    page_stride, side_stride, *inner = pages.strides
    k = by_token_and_head(replace(pages, strides=(page_stride, *inner)), "HND")
    last_page_lens = given.indices("last_page_lens")

    def length(sequence: Expr, own_pages: Expr) -> Expr:
        return select(own_pages > 0, (own_pages - 1) * spec.page_size + last_page_lens.at(sequence), 0)

    table, indptr = given.indices("page_values"), given.indices("page_indptr")
    access = Access(
        spec,
        Queries(batch, batch),
        PagedKeys(spec.page_size, given.sizes["pages"], table, listed, length, indptr),
        given.memories["q"],
        k,
        replace(k, base=side_stride),
        given.memories["out"],
        LogSumExp(given.memories["lse"], 1.0, EMPTY_LSE),
        given.scalars["sm_scale"],
        dialect.device.units,
    )
    with when(batch > 0):
        dialect.launch(launches_of(tiling, access, dialect))
