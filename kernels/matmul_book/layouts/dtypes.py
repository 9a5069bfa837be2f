"""The number formats, and what PTX calls them."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)

PTX_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "f32"}
