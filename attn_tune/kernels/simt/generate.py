"""Attention on a GPU's ordinary cores. group.py has the arithmetic; the targets differ in how threads cooperate."""

from collections.abc import Sequence

from attn_tune.kernels.dialects.cuda import CudaDialect
from attn_tune.kernels.dialects.dialect import Launch
from attn_tune.kernels.dialects.portable import PortableDialect, Rounds
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.simt.rules import SimtTiling
from attn_tune.kernels.simt.warps import warp_launch
from attn_tune.kernels.simt.workgroups import workgroup_launches


def generate(access: Access, tiling: SimtTiling, dialect: CudaDialect | PortableDialect) -> Sequence[Launch | Rounds]:
    if isinstance(dialect, PortableDialect):
        return workgroup_launches(access, tiling, dialect)
    return [warp_launch(access, tiling, dialect)]
