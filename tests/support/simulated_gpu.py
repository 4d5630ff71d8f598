"""A simulated GPU that computes on the CPU and, like CUDA, rejects operations that mix its tensors with the host's.

A CPU build of torch cannot index or differentiate fake CUDA tensors. Meta tensors accept some mixing, and have no
values for search to use. These tensors therefore report the meta device, and each wraps a host tensor.
"""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

GPU, HOST = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
INDEXING_OPERATIONS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SYNCHRONIZING_OPERATIONS = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.bincount,
)  # the host needs a value, or a result's size


class MixedDevicesError(RuntimeError):
    pass


class GpuTensor(torch.Tensor):
    is_cuda = True  # so that models take their path for CUDA
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_tensor):
        host_tensor = host_tensor.to_dense()  # an embedding's gradient is sparse
        layout = {
            "strides": host_tensor.stride(),
            "storage_offset": host_tensor.storage_offset(),
            "dtype": host_tensor.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, host_tensor.shape, device=GPU, **layout)
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("A GpuTensor was used outside `simulated_gpu()`.")


def check_same_device(operation, args, kwargs):
    """Allow a host tensor only as the source of a copy, as an index, or as a read-only scalar."""
    if operation is aten.copy_.default:
        return
    if operation.overloadpacket in INDEXING_OPERATIONS and isinstance(args[0], GpuTensor):
        args = [args[0], *args[2:]]
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if any(isinstance(tensor, GpuTensor) for tensor in tensors):
        for tensor in tensors:
            is_written = operation._schema.is_mutable and tensor is args[0]
            if not isinstance(tensor, GpuTensor) and (tensor.dim() or is_written):
                raise MixedDevicesError(f"{operation} got a host tensor of shape {list(tensor.shape)}")


def has_boolean_index(operation, args):
    indices = args[1] if operation.overloadpacket in INDEXING_OPERATIONS else []
    return any(isinstance(index, GpuTensor) and index.dtype == torch.bool for index in indices)


class GpuDispatchMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.host_copy_shapes = []
        self.synchronizations = []  # the operations at which the host would wait for the GPU

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        check_same_device(operation, args, kwargs)
        from_gpu = any(isinstance(value, GpuTensor) for value in tree_leaves(args))
        to_gpu = kwargs["device"] == GPU if kwargs.get("device") else from_gpu
        if from_gpu and (
            not to_gpu or operation.overloadpacket in SYNCHRONIZING_OPERATIONS or has_boolean_index(operation, args)
        ):
            self.synchronizations.append(str(operation))
        host_args, host_kwargs = tree_map_only(GpuTensor, lambda tensor: tensor.host_tensor, (args, kwargs))
        if kwargs.get("device"):
            host_kwargs["device"] = HOST
        result = operation(*host_args, **host_kwargs)
        if to_gpu:
            return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, GpuTensor, result))
        if from_gpu:
            self.host_copy_shapes.append(tuple(result.shape))
        return result


class ArrayConversionMode(TorchFunctionMode):
    """Convert arrays to host tensors first, since torch discards the values of an array sent to the meta device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor, torch.asarray) and kwargs.get("device") == GPU:
            return function(*args, **kwargs | {"device": HOST}).to(GPU)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = args[0], tree_map_only(np.ndarray, torch.from_numpy, args[1]), *args[2:]
        return function(*args, **kwargs)


@contextlib.contextmanager
def simulated_gpu():
    """Allow this thread to move tensors to `GPU`. Autocast and inference mode are disabled."""
    with (
        mock.patch("torch.is_autocast_enabled", lambda *_: False),
        mock.patch("torch.inference_mode", torch.no_grad),
        # Otherwise `Module.to` replaces each parameter by a new one, which unties tied weights.
        mock.patch("torch.__future__._swap_module_params_on_conversion", True),
        ArrayConversionMode(),
        GpuDispatchMode() as dispatch_mode,
    ):
        yield dispatch_mode
