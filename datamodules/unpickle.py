"""Reads other people's pickles without letting them run code: only plain data and NumPy arrays come out."""

import functools
import io
import math
import pickle
import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from datamodules.errors import InputError

MAX_GROWTH = 16
"""Values, and bytes of arrays, for each byte of a pickle. It is exceeded only by naming one object over and over."""
MAX_DEPTH = 64


def _refusal(what: str) -> InputError:
    return InputError(f"it holds more than plain data and arrays: {what}")


def _array(*_: object) -> np.ndarray:
    """Stands for `ndarray` and its reconstructor. The state that follows fills it, from bytes that the file holds."""
    return np.empty(0)


def _dtype(code: str, *_: object) -> np.dtype:
    if not re.fullmatch(r"[biufcSUO]\d{1,6}", code):
        raise _refusal(f"the type {code:.40}")
    return np.dtype(code, copy=True)


def _from_buffer(data: bytearray, dtype: np.dtype, shape: tuple[int, ...], order: Any, *axes: Any) -> np.ndarray:
    values = np.frombuffer(data, dtype)
    return values.reshape(shape).transpose(*axes) if axes else values.reshape(shape, order=order)


class _Unpickler(pickle._Unpickler):
    """The one in Python, as C's cannot be told what to check, and takes memory for any size that a file claims."""

    stack: list[Any]
    read: Callable[[int], bytes]
    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._allowance = MAX_GROWTH * max(len(data), 2**16)
        self._allowed = {
            ("numpy", "ndarray"): _array,
            ("numpy", "dtype"): _dtype,
            ("numpy._core.multiarray", "_reconstruct"): _array,
            ("numpy._core.multiarray", "scalar"): self._scalar,
            ("numpy._core.numeric", "_frombuffer"): lambda data, *form: _from_buffer(self._copy(data), *form),
            ("_codecs", "encode"): lambda text, _: bytes(self._copy(text.encode("latin1"))),  # As protocol 2 has it.
        }

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy.core.", "numpy._core."), name)  # NumPy 2 renamed the package.
        if key not in self._allowed:
            raise InputError(f"it holds more than plain data and arrays, and could run code: {module}.{name}")
        return self._allowed[key]

    def load(self) -> Any:
        level = [result := super().load()]
        for _ in range(MAX_DEPTH):
            above, level = level, []
            for value in above:
                level += (parts := _parts(value))
                self._spend(len(parts))
        if level:
            raise _refusal(f"over {MAX_DEPTH} levels")
        return result

    def _spend(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise _refusal("parts that repeat without end")

    def _copy(self, data: bytes | bytearray) -> bytearray:
        self._spend(len(data))
        return bytearray(memoryview(data))

    def _scalar(self, dtype: np.dtype, data: bytes) -> np.generic:
        return np.frombuffer(self._copy(data), dtype, 1)[0] if dtype.itemsize else dtype.type()

    def _fill(self, array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype, fortran: Any, data: Any) -> np.ndarray:
        """NumPy trusts a state, and reads past the end of a list that is shorter than the shape."""
        count = math.prod(map(int, shape))
        if array.size or len(data) != count * (1 if dtype.hasobject else dtype.itemsize or -1):
            raise ValueError("an array's contents do not fit its shape")
        self._spend(len(data))
        array.__setstate__((1, shape, dtype, fortran, list(data) if dtype.hasobject else bytes(data)))
        return array

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, np.dtype):  # Only its byte order: the rest could make numbers pass for pointers.
            target.__setstate__(target.newbyteorder(state[1]).__reduce__()[2])  # type: ignore[attr-defined]
        elif isinstance(target, np.ndarray):
            self._fill(target, *state[1:])
        else:
            raise _refusal(f"a state for a {type(target).__name__}")

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.BUILD[0]], dispatch[pickle.BYTEARRAY8[0]] = _build, _bytearray


def _check_keys(opcode: bytes, keys: slice) -> None:
    """Hashing tuples within tuples can overflow the C stack, or take for ever."""

    def load(unpickler: Any) -> None:
        if any(isinstance(part, tuple) for key in unpickler.stack[keys] if isinstance(key, tuple) for part in key):
            raise _refusal("a key of nested tuples")
        pickle._Unpickler.dispatch[opcode[0]](unpickler)

    _Unpickler.dispatch[opcode[0]] = load


_check_keys(pickle.SETITEM, slice(-2, -1))
for _opcode in (pickle.DICT, pickle.SETITEMS):
    _check_keys(_opcode, slice(None, None, 2))
for _opcode in (pickle.ADDITEMS, pickle.FROZENSET):
    _check_keys(_opcode, slice(None))


def _parts(value: object) -> list[object]:
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.hasobject else []
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, list | tuple | set | frozenset) else []


def load_pickle(data: bytes, source: object) -> Any:
    try:
        return _Unpickler(data).load()
    except InputError as error:
        raise InputError(f"{source} is refused: {error}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{source} is damaged or cut short ({type(error).__name__}: {error!s:.200}).") from None


@functools.lru_cache(32)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Cached, since an archive repeats the same few in a million files, and NumPy compiles each as Python."""
    stream, npy = io.BytesIO(header), np.lib.format
    return (npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0)(stream)


def load_npy(data: bytes, source: object) -> Any:
    """An `.npy` file's array, or the one object that `np.save` pickled into it."""
    stream = io.BytesIO(data)
    try:
        shape, is_fortran, dtype = _npy_header(stream.read(12) + stream.readline(2**14))  # It ends in a newline.
        if not dtype.hasobject:
            return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
    except Exception as error:
        raise InputError(f"{source} is not a whole .npy file ({error!r:.200}).") from None
    loaded = load_pickle(stream.read(), source)
    return loaded.item() if isinstance(loaded, np.ndarray) and loaded.shape == () else loaded
