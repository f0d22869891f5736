"""Reads other people's pickles without letting them run code: only plain data and NumPy arrays come out."""

import io
import pickle
from typing import Any

import numpy as np
from numpy._core import multiarray, numeric

from datamodules.errors import InputError


def _array(*_: object) -> np.ndarray:
    """Stands for `ndarray` and its reconstructor. The state that follows fills it, from bytes that the file holds."""
    return np.empty(0)


def _latin1(text: str, encoding: str) -> bytes:
    """Protocol 2 writes bytes as text."""
    return text.encode("latin1")


_ALLOWED = {
    ("numpy", "ndarray"): _array,
    ("numpy", "dtype"): np.dtype,
    ("numpy._core.multiarray", "_reconstruct"): _array,
    ("numpy._core.multiarray", "scalar"): multiarray.scalar,
    ("numpy._core.numeric", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
    ("_codecs", "encode"): _latin1,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy.core.", "numpy._core."), name)  # NumPy 2 renamed the package.
        if key not in _ALLOWED:
            raise InputError(f"it holds more than plain data and arrays, and could run code: {module}.{name}")
        return _ALLOWED[key]


def load_pickle(data: bytes, source: object) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except InputError as error:
        raise InputError(f"{source} is refused: {error}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{source} is damaged or cut short ({error!r:.200}).") from None


def load_npy(data: bytes, source: object) -> Any:
    """An `.npy` file's array, or the one object that `np.save` pickled into it."""
    stream, header = io.BytesIO(data), np.lib.format
    try:
        read_header = (
            header.read_array_header_1_0 if header.read_magic(stream)[0] == 1 else header.read_array_header_2_0
        )
        shape, is_fortran, dtype = read_header(stream)
        if not dtype.hasobject:
            return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
    except Exception as error:
        raise InputError(f"{source} is not a whole .npy file ({error!r:.200}).") from None
    loaded = load_pickle(stream.read(), source)
    return loaded.item() if isinstance(loaded, np.ndarray) and loaded.shape == () else loaded
