"""Workloads in a line."""

from attn_tune.problem.workload import Workload


def entry(*batch, **options):
    """`batch` holds (count, q_len, kv_len)."""
    groups = [dict(zip(("count", "q_len", "kv_len"), group, strict=True)) for group in batch]
    return {"q_heads": 6, "kv_heads": 2, "head_dim": 32, "batch": groups} | options


def workload(*batch, **options):
    return Workload.from_json(entry(*batch, **options))
