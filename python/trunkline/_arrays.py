"""Arrays of any library: handing them to the extension, and making results of the same kind.

PyTorch is never imported here. If a caller has a tensor, it is in `sys.modules` already.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trunkline import _core

Array: TypeAlias = Any
"""A PyTorch tensor, a NumPy array, or any other array with DLPack."""

FLOAT8 = "float8_e4m3fn"
LISTS = list, tuple

# NumPy exports these through no protocol, so they go as unsigned integers.
_AS_BITS = {"bfloat16": np.uint16, FLOAT8: np.uint8}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in _AS_BITS:
        return np.dtype(name)
    import ml_dtypes  # only now, since it takes far longer to import than all of trunkline

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


class DeviceArray:
    """A contiguous array that trunkline owns, for use without an array library on the GPU."""

    def __init__(self, shape: tuple[int, ...], dtype: str, gpu: int | None) -> None:
        self.shape = shape
        self.dtype = numpy_dtype(dtype)
        self._memory = _core.Allocation(shape, dtype, gpu)
        self._exporter = self._memory.dlpack()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        # It was written on the default stream, for which the reader's own may not wait.
        if stream not in (None, -1, 1):
            self._memory.read(np.empty(1, np.uint8))
        return self._exporter.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, once the work on the default stream is done."""
        array = np.empty(self.shape, self.dtype)
        self._memory.read(array.reshape(-1).view(np.uint8))
        return array


def to_device(array: NDArray[Any], gpu: int) -> DeviceArray:
    copy = DeviceArray(array.shape, array.dtype.name, gpu)
    copy._memory.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return copy


class Kind:
    """How to work with one library's arrays. This one needs nothing but DLPack."""

    def export(self, name: str, array: Array) -> object:
        """The array in a form that the extension takes, without a copy."""
        return array

    def mark_written(self, array: Array) -> None:
        """Tells the library that the extension has changed the array."""

    def shape(self, name: str, array: Array) -> tuple[int, ...]:
        return _core.inspect(name, array)[0]

    def dtype(self, name: str, array: Array) -> str:
        return _core.inspect(name, array)[1]

    def empty(self, name: str, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        """A result on the device of `like`."""
        return DeviceArray(shape, dtype, _core.inspect(name, like)[2])

    def empty_output(self, name: str, like: Array, shape: tuple[int, ...]) -> Array:
        """In the dtype of `like`, or in bfloat16 for FP8."""
        dtype = self.dtype(name, like)
        return self.empty(name, like, shape, "bfloat16" if dtype == FLOAT8 else dtype)

    def empty_gradient(self, name: str, array: Array, like: Array) -> Array:
        """With the shape and dtype of `array`, on the device of `like`."""
        return self.empty(name, like, shape_of(name, array), dtype_of(name, array))

    def finish(self, like: Array, result: Array) -> Array:
        """Turns a result of `empty`, now written, into the caller's kind."""
        if isinstance(like, DeviceArray):
            return result
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        else:
            library = sys.modules.get(type(like).__module__.partition(".")[0])
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(result)
        return result.numpy() if result.__dlpack_device__()[0] == 1 else result

    def stream_getter(self, like: Array) -> Callable[[], int]:
        """A function that gives the caller's current CUDA stream on the device of `like`."""
        return _default_stream


def _default_stream() -> int:
    return 0


@cache  # NumPy takes microseconds to print a dtype
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class _NativeKind(Kind):
    """A library that allocates the results itself."""

    def shape(self, name: str, array: Array) -> tuple[int, ...]:
        return tuple(array.shape)

    def dtype(self, name: str, array: Array) -> str:
        return _dtype_name(array.dtype)

    def finish(self, like: Array, result: Array) -> Array:
        return result


class _NumPy(_NativeKind):
    def export(self, name: str, array: Array) -> object:
        dtype = _dtype_name(array.dtype)
        return _core.Bits(array.view(_AS_BITS[dtype]), dtype) if dtype in _AS_BITS else array

    def empty(self, name: str, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))


def is_traced() -> bool:
    """Whether torch.compile or torch.export is recording this call. PyTorch must be imported."""
    try:
        return bool(sys.modules["torch"].compiler.is_compiling())
    except AttributeError:  # a PyTorch so old that its tensors are refused
        return False


def refuse_gradients(names: Sequence[str], values: Sequence[object]) -> None:
    """For each of the first values that is a tensor whose derivative would be lost."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    for index, name in enumerate(names):
        value = values[index]
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but this call has no backward pass for it. "
                f"Use torch.no_grad() or torch.inference_mode(), or pass {name}.detach()."
            )
    refuse_tangents(names, values)


def refuse_tangents(names: Sequence[str], values: Sequence[object]) -> None:
    torch = sys.modules.get("torch")
    if torch is None or is_traced():
        return
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0:  # then no tensor has one, and asking each is slow
        return
    for name, value in zip(names, values, strict=False):
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise ValueError(
                f"{name} has a tangent, but trunkline has no forward-mode differentiation. "
                f"Differentiate backward, or pass {name}.detach()."
            )


class _Torch(_NativeKind):
    def __init__(self, torch: Any) -> None:
        if torch.__version__ < "2.3":
            raise ImportError(
                f"PyTorch is {torch.__version__}, but trunkline needs 2.3 or later for its "
                "tensors. Upgrade it, or pass NumPy arrays."
            )
        self._torch = torch
        # Tensor.__dlpack__ is written in Python, and takes ten times as long.
        self._to_dlpack = torch.utils.dlpack.to_dlpack
        self._is_grad_enabled = torch.is_grad_enabled
        self._forward_ad = torch.autograd.forward_ad

    def export(self, name: str, array: Array) -> object:
        if (
            array.requires_grad and self._is_grad_enabled()
        ) or self._forward_ad._current_level >= 0:
            refuse_gradients((name,), (array,))
        if array.is_neg():
            raise ValueError(f"{name} is negated lazily. Pass {name}.resolve_neg().")
        try:
            return self._to_dlpack(array)
        except (RuntimeError, BufferError) as error:
            if array.dtype == self._torch.float8_e4m3fn and array.layout == self._torch.strided:
                # Older versions have no DLPack code for it.
                return _core.Bits(self.export(name, array.view(self._torch.uint8)), FLOAT8)
            raise TypeError(
                f"{name} is a {array.layout} tensor on {array.device}, which cannot be read in "
                f"place ({str(error).splitlines()[0]}). Pass a plain dense tensor on the CPU "
                "or on a CUDA GPU."
            ) from error

    def mark_written(self, array: Array) -> None:
        # So that autograd notices if it had saved the old values.
        self._torch.autograd.graph.increment_version(array)

    def empty(self, name: str, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return like.new_empty(size=shape, dtype=getattr(self._torch, dtype))

    def empty_output(self, name: str, like: Array, shape: tuple[int, ...]) -> Array:
        if like.dtype is self._torch.float8_e4m3fn:
            return self.empty(name, like, shape, "bfloat16")
        return like.new_empty(size=shape)  # by keyword, PyTorch parses it in half the time

    def empty_gradient(self, name: str, array: Array, like: Array) -> Array:
        if type(array) is type(like):
            return array.new_empty(size=array.shape)
        return super().empty_gradient(name, array, like)

    def stream_getter(self, like: Array) -> Callable[[], int]:
        if not like.is_cuda:
            return _default_stream
        # What torch.compile's own code calls; torch.cuda.current_stream takes microseconds.
        raw_stream, index = self._torch._C._cuda_getCurrentRawStream, like.get_device()
        return lambda: raw_stream(index)


class _TorchWrapper(_Torch):
    """A subclass that intercepts operators, like FakeTensor. It has no data of its own."""

    def export(self, name: str, array: Array) -> object:
        raise TypeError(
            f"{name} is a {type(array).__name__}, which cannot be read in place. Pass a plain "
            "tensor, or trace the call with torch.compile or torch.export."
        )


class _KindsByType(dict[type, Kind]):
    def __missing__(self, array_type: Any) -> Kind:
        torch = sys.modules.get("torch")
        if torch is not None and issubclass(array_type, torch.Tensor):
            is_plain = array_type.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            kind: Kind = _Torch(torch) if is_plain else _TorchWrapper(torch)
        else:
            kind = _NumPy() if issubclass(array_type, np.ndarray) else Kind()
        self[array_type] = kind
        return kind


KINDS = _KindsByType()


def export(name: str, array: Array) -> object:
    return KINDS[type(array)].export(name, array)


def export_optional(name: str, array: Array | None) -> object:
    return None if array is None else KINDS[type(array)].export(name, array)


def shape_of(name: str, array: Array) -> tuple[int, ...]:
    return KINDS[type(array)].shape(name, array)


def dtype_of(name: str, array: Array) -> str:
    return KINDS[type(array)].dtype(name, array)


def mark_written(array: Array) -> None:
    KINDS[type(array)].mark_written(array)


def export_indices(name: str, indices: Array | None) -> object:
    """Like `export_optional`, but small arrays such as lengths may be lists."""
    if indices is None:
        return None
    if isinstance(indices, LISTS):
        try:
            indices = np.array(indices)
        except ValueError as error:
            raise ValueError(f"{name} has rows of unequal lengths. Pad them with -1.") from error
        if indices.size == 0:
            indices = indices.astype(np.int64)
    return KINDS[type(indices)].export(name, indices)
