"""The element types of queries, keys and values."""

import ml_dtypes
import numpy as np

FLOATS: dict[str, np.dtype] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
}
FP8 = "float8_e4m3fn"
FP8_MAX = 448.0
CACHE_FLOATS: dict[str, np.dtype] = {**FLOATS, FP8: np.dtype(ml_dtypes.float8_e4m3fn)}


def item_bytes(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def roundoff(dtype: np.dtype) -> float:
    """The largest relative error of rounding to `dtype`."""
    return float(ml_dtypes.finfo(dtype).eps) / 2
