"""Runs a Triton kernel on a CPU, in Triton's own interpreter, inside a JAX program."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax.experimental.buffer_callback import buffer_callback
from triton.runtime import interpreter

_lock = threading.Lock()  # the interpreter's state is global, and each CPU device has a thread
_NARROW_FLOATS = {"bf16": jnp.bfloat16, "fp8e4nv": jnp.float8_e4m3fn}  # by Triton's names


def interpreted(
    kernel: Any,
    grid: int,
    names: Sequence[str],
    constants: dict[str, Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> Callable[..., Any]:
    """A JAX function of the kernel's inputs. `names` are those of its inputs and outputs."""

    def run(_context: Any, results: Any, *operands: Any) -> None:
        arrays = [np.asarray(buffer) for buffer in (*operands, *results)]
        for index, result in enumerate(arrays[len(operands) :]):
            if index not in aliases.values():
                result.fill(np.nan)  # so that a read of what no program wrote shows
        with _lock, _interpreting(kernel, arrays), np.errstate(all="ignore"):
            arguments = dict(zip(names, map(_pointer, arrays), strict=True)) | constants
            interpreter.interpreter_builder.set_grid_dim(grid, 1, 1)
            for program in range(grid):
                interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
                kernel(**arguments)

    return buffer_callback(run, list(outputs), input_output_aliases=aliases)


def _pointer(array: np.ndarray) -> tl.tensor:
    kind = tl.pointer_type(getattr(tl, array.dtype.name))
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _cast(value: Any, kind: Any) -> Any:
    """The interpreter keeps bfloat16 and FP8 as integers, and would compute with those."""
    stored = interpreter._get_np_dtype(kind)
    data = value.data.view(_NARROW_FLOATS.get(value.dtype.scalar.name, value.data.dtype))
    cast = data.astype(_NARROW_FLOATS.get(kind.scalar.name, stored)).view(stored)
    return interpreter.TensorHandle(cast, kind.scalar)


@contextmanager
def _interpreting(kernel: Any, arrays: Sequence[np.ndarray]) -> Iterator[None]:
    """Switch Triton to its interpreter for a while, with bfloat16 and with bounds checks.

    Its own switch, TRITON_INTERPRET, is read at import and holds for the whole process.
    """
    builder = interpreter.interpreter_builder
    bounds = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]

    def dot(a: Any, b: Any, *others: Any, plain: Any = builder.create_dot) -> Any:
        return plain(_cast(a, tl.float32), _cast(b, tl.float32), *others)

    def checked(access: Any, mask_at: int) -> Any:
        def within_bounds(*args: Any, **kwargs: Any) -> Any:
            addresses = args[0].data[args[mask_at].data.astype(bool)]
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                if not any(start <= low <= high < stop for start, stop in bounds):
                    raise IndexError(f"{kernel.__name__} reaches outside its arrays")
            return access(*args, **kwargs)

        return within_bounds

    with ExitStack() as stack:
        for owner, name, replacement in (
            (triton.JITFunction, "__call__", _call),
            # These checks are slow, and report nothing unless Triton is being debugged.
            (builder, "options", replace(builder.options, sanitize_overflow=False)),
            (builder, "cast_impl", _cast),
            (builder, "create_fp_to_fp", lambda value, kind, _rounding: _cast(value, kind)),
            (builder, "create_dot", dot),
            (builder, "create_masked_load", checked(builder.create_masked_load, 1)),
            (builder, "create_masked_store", checked(builder.create_masked_store, 2)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        # Our kernels name the language `tl`, and Triton's library of reductions names it `core`.
        for function in kernel, tl.sum:
            stack.callback(interpreter._patch_lang(function.fn).restore)
        # Triton 3.6 reads a loop's bounds in a way that recent NumPy refuses.
        stack.enter_context(patch.object(tl.tensor, "__index__", lambda x: x.handle.data.item()))
        yield
