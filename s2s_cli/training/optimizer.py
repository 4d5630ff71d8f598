"""AdamW or SOAP, with gradient clipping and weight averaging, on flat buffers that hold every parameter."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config.training import TrainConfig
from ..errors import UserError
from ..models.interface import Model
from ..models.kernels import apply_adam_update
from ..models.layers import Head
from ..models.weights import Weights, canonicalize_weight_names
from .parallel.process_group import ProcessGroup
from .parallel.shard_pool import ShardPool
from .parallel.shared_memory import allocate_shared

_AVERAGE_INTERVAL, _COVARIANCE_INTERVAL, _REFRESH_INTERVAL = 4, 4, 24  # steps
_MIN_PARALLEL_PARAMETERS = 200_000  # a smaller update runs in one process
_MIN_SOAP_SIZE, _MAX_SOAP_COLUMNS = 8, 1024  # above the maximum, an eigendecomposition costs more than it saves
_COVARIANCE_DECAY = 0.85
_MAX_DIAGONAL_JITTER = 0.05  # relative to the covariance's mean eigenvalue


class Eigenbasis:
    """The basis in which SOAP (Vyas et al. 2024) runs Adam for one weight matrix [M, K].

    Adam scales each weight independently, so it learns slowly if a layer's inputs are correlated. The eigenbasis of
    the gradient covariance decorrelates them. This is the one-sided form, which rotates only the input side.
    """

    def __init__(self, buffer: Tensor, dtype: torch.dtype) -> None:
        """`buffer` [3, K, K] is zero-filled storage. Matmuls run in `dtype`."""
        self.covariance, self.basis, self.next_basis = buffer
        self.basis.fill_diagonal_(1)
        self.dtype = dtype

    def project_gradient(self, gradient: Tensor, divisor: Tensor, step: int) -> None:
        """Update the covariance with `gradient / divisor`, and rotate `gradient` [M, K] into the basis in place."""
        cast_gradient = gradient.to(self.dtype)
        if step % _COVARIANCE_INTERVAL == 0 or _is_refresh_step(step):
            scaled = cast_gradient / divisor
            self.covariance.lerp_((scaled.T @ scaled).float(), 1 - _COVARIANCE_DECAY)
        gradient.copy_(cast_gradient @ self.basis.to(self.dtype))

    def unproject_update(self, update: Tensor) -> Tensor:
        return update.to(self.dtype) @ self.basis.to(self.dtype).T

    def compute_next_basis(self) -> None:
        covariance = self.covariance.cpu() / self.covariance.diagonal().mean().clamp(min=1e-30).item()
        # Without jitter, rounding errors would determine the eigenvectors of directions that have had no gradient.
        jitter = torch.linspace(0, _MAX_DIAGONAL_JITTER, len(covariance)).diag()
        self.next_basis.copy_(torch.linalg.eigh(covariance + jitter).eigenvectors)

    def switch_basis(self, moments: Tensor) -> None:
        """Make `next_basis` current, and rotate Adam's `moments` [2, M, K] into it."""
        rotation = self.basis.to(self.dtype).T @ self.next_basis.to(self.dtype)
        first_moment, second_moment = moments
        first_moment.copy_(first_moment.to(self.dtype) @ rotation)
        second_moment.copy_(second_moment.to(self.dtype) @ rotation.square())
        self.basis.copy_(self.next_basis)


class SoapMatrix(NamedTuple):
    """Views of one weight matrix in the flat buffers. `moments` are stored in `eigenbasis`."""

    name: str
    weights: Tensor
    gradient: Tensor
    moments: Tensor
    average: Tensor
    eigenbasis: Eigenbasis

    @property
    def cost(self) -> int:
        return self.weights.numel() * self.weights.shape[1]


class Optimizer:
    """Each shard fills a gradient buffer. The update is then split into partitions, one for each shard's process.

    Adam's decisions, such as skipping an update, are tensor operations, so that it never synchronizes with a GPU.
    """

    def __init__(self, model: Model, config: TrainConfig, pool: ShardPool, precision: str) -> None:
        self.config, self.pool, self.uses_loss_scaling = config, pool, precision == "fp16"
        # SOAP's matrices come last, so that the other parameters are contiguous and Adam updates them in one call.
        soap_ids = _select_soap_parameters(model) if config.optimizer == "soap" else set()
        trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.names, self.parameters = zip(*sorted(trainable, key=lambda item: id(item[1]) in soap_ids))
        size, device = sum(parameter.numel() for parameter in self.parameters), self.parameters[0].device

        self.weights = allocate_shared(size, device=device)
        for parameter, view in zip(self.parameters, self._unflatten(self.weights)):
            parameter.data = view.copy_(parameter.data)
        self.average = allocate_shared(size, device=device).copy_(self.weights)
        self.moments = allocate_shared(2, size, device=device)
        self.gradients = allocate_shared(config.shards, size, device=device)
        self.gradient_views = [self._unflatten(buffer) for buffer in self.gradients]

        self.update_count, self.loss_scale, self.divisor, self.skip_flag = allocate_shared(4, device=device)  # scalars
        self.loss_scale.fill_(64.0 if self.uses_loss_scaling else 1.0)
        self.consecutive_skips = torch.zeros((), device=device)

        soap_indices = [index for index, parameter in enumerate(self.parameters) if id(parameter) in soap_ids]
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        bases, self.next_bases = _allocate_bases([self.parameters[i].shape[1] for i in soap_indices], device, dtype)
        weights, moments, averages = map(self._unflatten, (self.weights, self.moments, self.average))
        self.matrices = [
            SoapMatrix(self.names[i], weights[i], self.gradient_views[0][i], moments[i], averages[i], basis)
            for i, basis in zip(soap_indices, bases)
        ]

        partition_count = config.shards if size > _MIN_PARALLEL_PARAMETERS else 1
        self.gradient_slices = _split_range(size, partition_count)
        self.adam_slices = _split_range(size - sum(matrix.weights.numel() for matrix in self.matrices), partition_count)
        self.matrix_partitions = _partition_by_cost(self.matrices, partition_count)
        self.squared_norms = allocate_shared(partition_count, device=device)
        self.tasks = self._sum_buffers, self._compute_norm, self._apply_update, self._compute_bases, self._switch_bases

    def backward(self, loss: Tensor, buffer_index: int, zero_first: bool) -> None:
        """Add the gradient of `loss` to the buffer at `buffer_index`."""
        gradients = torch.autograd.grad(loss, self.parameters, self.loss_scale, allow_unused=True)
        if zero_first:
            self.gradients[buffer_index].zero_()
        for view, gradient in zip(self.gradient_views[buffer_index], gradients):
            if gradient is not None and gradient.is_sparse:
                view.index_add_(0, gradient._indices()[0], gradient._values())
            elif gradient is not None:
                view.add_(gradient)

    def step(self, step: int, lr: float, token_count: int, group: ProcessGroup) -> None:
        """Update the weights with the sum of all ranks' gradient buffers, divided by `token_count`."""
        partitions = [(index,) for index in range(len(self.gradient_slices))]
        self.pool.map(self._sum_buffers, partitions)
        if group.size > 1:
            group.all_reduce(self.gradients[0])
            self.pool.map(self._compute_norm, partitions)

        # One division takes the mean, removes the loss scale and clips.
        norm = self.squared_norms.sum().sqrt()
        self.divisor.copy_(self.loss_scale * token_count)
        if self.config.clip:
            self.divisor.clamp_(min=norm / self.config.clip)

        self.skip_flag.copy_(~norm.isfinite())
        self.update_count += 1 - self.skip_flag
        self.consecutive_skips = (self.consecutive_skips + 1) * self.skip_flag
        if self.uses_loss_scaling:  # the scale grows slowly, and is halved at each overflow
            self.loss_scale *= torch.where(self.skip_flag > 0, 0.5, 1.001)
        self.pool.map(self._apply_update, [(index, step, lr) for (index,) in partitions])

        if self.matrices and _is_refresh_step(step):
            # Eigenvectors are sensitive to rounding, which differs between machines, so all ranks use the leader's.
            if group.is_leader:
                self.pool.map(self._compute_bases, partitions)
            group.broadcast(self.next_bases)
            self.pool.map(self._switch_bases, partitions)

    def _sum_buffers(self, partition: int) -> None:
        total, *buffers = self.gradients[:, self.gradient_slices[partition]]
        for buffer in buffers:
            total += buffer
        self._compute_norm(partition)

    def _compute_norm(self, partition: int) -> None:
        gradient = self.gradients[0, self.gradient_slices[partition]]
        self.squared_norms[partition] = gradient @ gradient

    def _apply_update(self, partition: int, step: int, lr: float) -> None:
        indices, weight_decay = self.adam_slices[partition], self.config.weight_decay
        self._apply_adam(self.weights[indices], self.gradients[0, indices], self.moments[:, indices], lr, weight_decay)
        self._update_average(self.average[indices], self.weights[indices], step)
        for matrix in self.matrix_partitions[partition]:
            if not self.skip_flag:
                matrix.eigenbasis.project_gradient(matrix.gradient, self.divisor, step)
                update = torch.zeros_like(matrix.weights)
                self._apply_adam(update, matrix.gradient, matrix.moments, lr, 0.0)
                matrix.weights.mul_(1 - lr * weight_decay).add_(matrix.eigenbasis.unproject_update(update))
            self._update_average(matrix.average, matrix.weights, step)

    def _apply_adam(self, weights: Tensor, gradient: Tensor, moments: Tensor, lr: float, weight_decay: float) -> None:
        apply_adam_update(
            weights, gradient, moments, self.update_count, self.divisor, self.skip_flag,
            lr=lr, betas=(0.9, self.config.beta2), weight_decay=weight_decay,
        )  # fmt: skip

    def _update_average(self, average: Tensor, weights: Tensor, step: int) -> None:
        """Average over the last `config.average * step` steps. Up to `_AVERAGE_INTERVAL` steps, copy `weights`."""
        window_size = self.config.average * step
        if window_size <= _AVERAGE_INTERVAL or step % _AVERAGE_INTERVAL == 0:
            average.lerp_(weights, _AVERAGE_INTERVAL / max(_AVERAGE_INTERVAL, window_size))

    def _compute_bases(self, partition: int) -> None:
        for matrix in self.matrix_partitions[partition]:
            matrix.eigenbasis.compute_next_basis()

    def _switch_bases(self, partition: int) -> None:
        for matrix in self.matrix_partitions[partition]:
            matrix.eigenbasis.switch_basis(matrix.moments)

    def get_state(self) -> Weights:
        """Key the state by parameter name, so that it does not depend on the order of the model's parameters."""
        state = {f"{kind}/{name}": view for kind, views in self._group_state().items() for name, view in views.items()}
        return state | {"updates": self.update_count, "loss_scale": self.loss_scale}

    def load_state(self, model: Model, state: Weights) -> None:
        for kind, views in self._group_state().items():
            saved = {key.partition("/")[2]: tensor for key, tensor in state.items() if key.startswith(f"{kind}/")}
            saved = canonicalize_weight_names(model, saved)
            if missing := views.keys() - saved.keys():
                raise UserError(f"The saved run has no optimizer state for {min(missing)}. Continue with --init-from.")
            for name, view in views.items():
                view.copy_(saved[name])
        self.update_count.copy_(state["updates"])
        if self.uses_loss_scaling:
            self.loss_scale.copy_(state["loss_scale"])

    def _group_state(self) -> dict[str, Weights]:
        buffers = {"average": self.average, "first_moment": self.moments[0], "second_moment": self.moments[1]}
        return {kind: self.get_named_views(buffer) for kind, buffer in buffers.items()} | {
            "covariance": {matrix.name: matrix.eigenbasis.covariance for matrix in self.matrices},
            "basis": {matrix.name: matrix.eigenbasis.basis for matrix in self.matrices},
        }

    def get_named_views(self, buffer: Tensor) -> Weights:
        return dict(zip(self.names, self._unflatten(buffer)))

    def _unflatten(self, buffer: Tensor) -> list[Tensor]:
        """Split `buffer` [..., size] into one view [..., *shape] for each parameter."""
        chunks = buffer.split([parameter.numel() for parameter in self.parameters], -1)
        return [chunk.view(buffer.shape[:-1] + parameter.shape) for chunk, parameter in zip(chunks, self.parameters)]


def _select_soap_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the matrices to rotate. A table with a row for each token gains too little for its size."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | Head)]
    matrices = [p for p in model.parameters() if p.dim() == 2 and min(p.shape) >= _MIN_SOAP_SIZE]
    matrix_ids = {id(matrix) for matrix in matrices if matrix.shape[1] <= _MAX_SOAP_COLUMNS}
    return matrix_ids - {id(parameter) for table in tables for parameter in table.parameters()}


def _is_refresh_step(step: int) -> bool:
    return step % _REFRESH_INTERVAL == 0 or step in (1, 2, 4, 8, 16)  # the covariance changes faster at first


def _allocate_bases(sizes: list[int], device: torch.device, dtype: torch.dtype) -> tuple[list[Eigenbasis], Tensor]:
    """Return an eigenbasis for each of `sizes`, and a flat view of every `next_basis` to broadcast to all ranks."""
    buffer = allocate_shared(3, sum(size**2 for size in sizes), device=device)
    chunks = buffer.split([size**2 for size in sizes], 1)
    return [Eigenbasis(chunk.view(3, size, size), dtype) for chunk, size in zip(chunks, sizes)], buffer[2]


def _split_range(size: int, slice_count: int) -> list[slice]:
    starts = [size * index // slice_count // 64 * 64 for index in range(slice_count)]  # aligned for SIMD
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], size])]


def _partition_by_cost(matrices: list[SoapMatrix], partition_count: int) -> list[list[SoapMatrix]]:
    """Assign `matrices` greedily, largest first, to the partition with the lowest total cost."""
    partitions: list[list[SoapMatrix]] = [[] for _ in range(partition_count)]
    for matrix in sorted(matrices, key=lambda matrix: matrix.cost, reverse=True):
        min(partitions, key=lambda partition: sum(assigned.cost for assigned in partition)).append(matrix)
    return partitions
