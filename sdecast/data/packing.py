"""Arrays as text, so that a layout stays a plain value: it compares, hashes and goes into JSON."""

import base64
import zlib

import numpy as np


def pack(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes())).decode()


def unpack(text: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        stored = zlib.decompress(base64.b64decode(text))
    except zlib.error as error:
        raise ValueError(f"a packed array is damaged: {error}") from None
    return np.frombuffer(stored, dtype).reshape(shape).copy()
