"""Tensors in shared memory, and a pickler that sends them to other processes by reference.

The memory is anonymous, so a container's small /dev/shm does not limit it, and it is freed when the last process that
maps it exits or is killed. torch's shared memory guarantees neither on every platform.
"""

import annotationlib
import ctypes
import errno
import io
import math
import mmap
import os
import secrets
import sys
import weakref
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from ...errors import S2SError


class BlockHandle(NamedTuple):
    """Identifies a block to another process: by `name` on Windows, and by the inherited `descriptor` elsewhere."""

    name: str
    size: int
    descriptor: int


class SharedBlock(mmap.mmap):
    handle: BlockHandle
    address: int  # in this process


_blocks: weakref.WeakValueDictionary[str, SharedBlock] = weakref.WeakValueDictionary()  # kept alive by tensors


def allocate_shared(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return zeros that all processes of a shard pool share. Call this before `ShardPool.start_workers`."""
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, device=device, dtype=dtype)
    name, size = f"s2s-{secrets.token_hex(12)}", math.prod(shape) * dtype.itemsize  # macOS allows 31 characters
    try:
        block = _create_block(name, size)
    except OSError as error:
        if error.errno in (errno.EFBIG, errno.EMFILE):  # file limits apply to a block
            raise S2SError(f"Cannot allocate shared memory: {error.strerror}. Raise that limit with ulimit.") from None
        raise MemoryError from error
    return torch.frombuffer(block, dtype=dtype).view(shape)


def _create_block(name: str, size: int) -> SharedBlock:
    if sys.platform == "win32":
        return attach_block(BlockHandle(name, size, -1))
    descriptor = _open_anonymous_file(name)
    try:
        os.ftruncate(descriptor, size)
        block = attach_block(BlockHandle(name, size, descriptor))
    except OSError:
        os.close(descriptor)
        raise
    weakref.finalize(block, os.close, descriptor)
    return block


def _open_anonymous_file(name: str) -> int:
    if sys.platform == "linux":
        # Some builds lack os.memfd_create. The flag 1 is MFD_CLOEXEC.
        if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    import _posixshmem  # used by multiprocessing.shared_memory, which would also start a resource tracker

    descriptor = _posixshmem.shm_open(f"/{name}", os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(f"/{name}")
    return descriptor


def attach_block(handle: BlockHandle) -> SharedBlock:
    """Map the block of `handle`. Pickles can refer to it while the result is referenced."""
    platform_options: dict[str, Any] = {"tagname": handle.name} if sys.platform == "win32" else {}
    block = _blocks[handle.name] = SharedBlock(handle.descriptor, handle.size, **platform_options)
    block.handle, block.address = handle, np.frombuffer(block, np.uint8).ctypes.data
    return block


def get_live_blocks() -> list[SharedBlock]:
    return [block for reference in _blocks.valuerefs() if (block := reference()) is not None]


def dumps(value: Any) -> bytes:
    """Pickle `value` for a process that has attached the live blocks. A script's classes are pickled by value."""
    file = io.BytesIO()
    _SharedMemoryPickler(file).dump(value)
    return file.getvalue()


class _SharedMemoryPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if location := _locate_address(value.ctypes.data):
                return _rebuild_array, (*location, value.dtype, value.shape, value.strides)
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):  # a parameter is reduced to its data
            if value.layout == torch.strided and (location := _locate_address(value.data_ptr())):
                return _rebuild_tensor, (*location, value.dtype, value.shape, value.stride(), value.requires_grad)
        elif isinstance(value, FunctionType):
            try:
                annotationlib.get_annotations(value)  # cloudpickle evaluates them for a local function
            except NameError:  # a name is imported under TYPE_CHECKING
                value.__annotations__ = annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
        return super().reducer_override(value)


def _locate_address(address: int) -> tuple[str, int] | None:
    """Return the name of the block that contains `address`, and the byte offset in it."""
    for block in get_live_blocks():
        if 0 <= address - block.address < block.handle.size:
            return block.handle.name, address - block.address
    return None


def _rebuild_tensor(name: str, offset: int, dtype: torch.dtype, shape: Any, strides: Any, needs_grad: bool) -> Tensor:
    storage = torch.frombuffer(_blocks[name], dtype=torch.uint8).untyped_storage()
    view = torch.empty(0, dtype=dtype).set_(storage, offset // dtype.itemsize, shape, strides)
    return view.requires_grad_(needs_grad)


def _rebuild_array(name: str, offset: int, dtype: np.dtype, shape: Any, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, _blocks[name], offset, strides)
