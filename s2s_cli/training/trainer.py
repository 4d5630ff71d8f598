"""One training step: take a batch for each shard, compute their gradients in parallel, and update the weights."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..config.architecture import MachineProfile
from ..config.training import TrainConfig
from ..data.batching import PaddedBatch, PairBatches, TextBatches
from ..data.corpus import Corpus
from ..data.processor import TextProcessor
from ..data.ragged import RaggedArray
from ..data.tokenizers import COPY_ID
from ..errors import UserError
from ..models.device import seed_device
from ..models.interface import Model, State
from ..models.kernels import has_bf16, pad_rows
from ..models.layers import reseed_thread_rng
from ..models.weights import Weights, get_weights
from ..system import release_freed_memory
from .cooccurrence import initialize_embeddings
from .objective import Objective, StemSwapper
from .optimizer import Optimizer
from .parallel.process_group import ProcessGroup
from .parallel.shard_pool import ShardPool
from .parallel.shared_memory import allocate_shared
from .plan import TrainingPlan
from .state import StepResult, TrainingState

_AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_BF16_WORKLOAD = 100_000_000  # parameters times tokens per shard; below this, a CPU's casts cancel the speedup
_MAX_COUNTED_TOKENS = 5_000_000  # to estimate the frequencies of outputs


def get_learning_rate(config: TrainConfig, budget_fraction: float) -> float:
    """Follow a trapezoidal schedule: linear warmup, a constant phase and linear decay."""
    warmup_factor = (budget_fraction + 1e-3) / config.warmup if config.warmup else 1.0
    decay_factor = (1 - budget_fraction) / config.decay if config.decay else 1.0
    return config.lr * max(0.0, min(1.0, warmup_factor, decay_factor))


def get_forcing_ratio(config: TrainConfig, epoch: float) -> float:
    """Return the probability that a decoder input is the reference token. Every schedule begins at `tf_start`."""
    if config.tf_schedule == "constant":
        return config.tf_start
    time_constant = 1 / (1 - config.tf_decay)
    factor = {
        "exponential": config.tf_decay**epoch,
        "linear": 1 - epoch / time_constant,
        "inverse-sigmoid": (time_constant + 1) / (time_constant + math.exp(min(4 * epoch / time_constant, 700))),
    }[config.tf_schedule]
    return max(min(config.tf_floor, config.tf_start), config.tf_start * factor)


class Precision(NamedTuple):
    model: str
    optimizer: str  # its matmuls are large even if the model's are small


def select_device_precision(requested: str, device: torch.device) -> str:
    """Resolve --precision. `auto` is the format in which `device` runs large matmuls fastest."""
    if requested == "fp16" and device.type == "cpu":
        raise UserError("--precision fp16 requires a GPU. On a CPU, use fp32 or bf16.")
    if requested != "auto":
        return requested
    if has_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def select_precision(
    requested: str, machine: MachineProfile, model: Model, plan: TrainingPlan, targets: RaggedArray
) -> Precision:
    """With `auto`, keep a model with small matmuls in fp32 on a CPU, which is as fast and uses less memory."""
    config, submodel = plan.config, model.get_submodels()[0]
    row_tokens = config.window if plan.spec.processor.lm else len(targets.tokens) / len(targets)
    shard_tokens = (config.batch_size * row_tokens if config.batch_size else config.batch_tokens) / config.shards
    parameter_count = sum(parameter.numel() for parameter in submodel.parameters())
    is_small = parameter_count * shard_tokens < _MIN_BF16_WORKLOAD or submodel.has_small_operations
    uses_fp32 = requested == "auto" and machine.device_type == "cpu" and is_small
    return Precision("fp32" if uses_fp32 else machine.precision, machine.precision)


class _PaddedLinear(nn.Linear):
    """Rounds its row count up, because a CPU compiles a bf16 kernel for each shape."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        return super().forward(pad_rows(rows))[: len(rows)].view(*input.shape[:-1], self.out_features)


class Shard(NamedTuple):
    """The part of a step that one process computes in one forward and backward pass."""

    id: int  # unique among the step's shards on all ranks
    batch: PaddedBatch
    lm_state: State | None  # a language model's final state from the previous step


@dataclass(eq=False)
class GradientTask:
    """Each worker process gets a copy of this, so it holds neither the corpus nor the training state."""

    config: TrainConfig
    device: torch.device
    precision: str
    objectives: list[Objective]  # one for each submodel
    stem_swapper: StemSwapper | None
    optimizer: Optimizer
    buffer_statistics: Tensor  # [buffers, 2] loss and correct count

    def __call__(
        self, buffer_index: int, shards: list[Shard], step: int, forcing_ratio: float, budget_fraction: float
    ) -> dict[int, State]:
        """Fill one gradient buffer from `shards`. Return a language model's final states by shard id."""
        totals, lm_states, dtype = self.buffer_statistics[buffer_index].zero_(), {}, _AUTOCAST_DTYPES[self.precision]
        for shard in shards:
            rng = reseed_thread_rng(self.config.seed, step, shard.id)
            seed_device(self.device, int(rng.integers(2**62)))
            batch = self.stem_swapper(shard.batch, rng) if self.stem_swapper else shard.batch
            objective = self.objectives[shard.id % len(self.objectives)]
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                loss, statistics, state = objective(batch, shard.lm_state, forcing_ratio, budget_fraction, rng)
            self.optimizer.backward(loss, buffer_index, zero_first=shard is shards[0])
            totals += statistics.nan_to_num(0, 0, 0)
            if objective.processor.lm:
                lm_states[shard.id] = {name: tensor.detach().nan_to_num() for name, tensor in state.items()}
        return lm_states


class Trainer:
    def __init__(
        self,
        model: Model,
        state: TrainingState,
        corpus: Corpus,
        device: torch.device,
        precision: Precision,
        pool: ShardPool,
        group: ProcessGroup,
    ) -> None:
        self.state, self.device, self.pool, self.group = state, device, pool, group
        config, processor = state.plan.config, state.plan.spec.processor
        shards_per_rank = config.shards * config.accumulate
        self.config, self.shard_ids = config, range(group.rank * shards_per_rank, (group.rank + 1) * shards_per_rank)

        sources, targets = corpus.load_training_ids(processor)
        self.batches = (TextBatches if processor.lm else PairBatches)(sources, targets, config, state.progress.position)
        stem_swapper = StemSwapper(processor, sources, config.stem_swap) if config.stem_swap else None
        counts = _count_outputs(sources, targets, processor)
        if not state.last_weights:
            for submodel in model.get_submodels():
                submodel.head.initialize_bias(counts)
                if config.cooccurrence:
                    initialize_embeddings(*submodel.token_embeddings(), sources, targets)

        if device.type == "cpu" and precision.model == "bf16":
            for layer in model.modules():
                if type(layer) is nn.Linear:
                    layer.__class__ = _PaddedLinear  # in place, so that its parameters keep their names and stay tied
        self.model = model.to(device).train()
        objectives = [Objective(submodel, config, processor, counts, device) for submodel in model.get_submodels()]
        self.optimizer = Optimizer(model, config, pool, precision.optimizer)
        buffer_statistics = allocate_shared(config.shards, 2, device=device)
        self.gradient_task = GradientTask(
            config, device, precision.model, objectives, stem_swapper, self.optimizer, buffer_statistics
        )
        self.statistics = torch.zeros(2, device=device)  # loss and correct count since the last validation
        self.last_loss = torch.zeros((), device=device)  # per token
        self.lm_states: dict[int, State] = {}  # by shard id
        if state.trainer_state:
            self._load_state(state.trainer_state)
        else:  # a different CPU may have rounded the initial weights differently
            group.broadcast(self.optimizer.weights)

    def start_workers(self) -> AbstractContextManager[None]:
        """Return the context within which `step` must be called."""
        return self.pool.start_workers(self.gradient_task, release_freed_memory, *self.optimizer.tasks)

    def step(self, budget_fraction: float) -> StepResult:
        config, progress = self.config, self.state.progress
        lr, forcing_ratio = get_learning_rate(config, budget_fraction), get_forcing_ratio(config, progress.epoch)

        # Every rank draws the rows of all shards, so that all agree on the token count and the position in the data.
        shard_rows = self.batches.take_batches(len(self.shard_ids) * self.group.size)
        token_counts = [self.batches.count_tokens(rows) for rows in shard_rows]
        shards = [Shard(i, self.batches.build_batch(shard_rows[i]), self.lm_states.get(i)) for i in self.shard_ids]

        # With --accumulate there are more shards than gradient buffers, and each buffer sums several.
        calls = [
            (buffer_index, shards[buffer_index :: config.shards], progress.step, forcing_ratio, budget_fraction)
            for buffer_index in range(config.shards)
        ]
        for lm_states in self.pool.map(self.gradient_task, calls):
            self.lm_states |= lm_states
        statistics = self.gradient_task.buffer_statistics.sum(0)
        self.statistics += statistics
        self.last_loss = statistics[0] / sum(token_counts[i] for i in self.shard_ids)

        self.optimizer.step(progress.step + 1, lr, sum(token_counts), self.group)
        return StepResult(lr, forcing_ratio, sum(token_counts), self.batches.position, self.batches.epoch)

    def pop_metrics(self, token_count: int) -> dict[str, float]:
        """Return the training metrics of the `token_count` tokens since the last call, and reset them."""
        self.group.all_reduce(self.statistics)
        loss, accuracy = (self.statistics / token_count).tolist()
        self.statistics.zero_()
        return {"train_loss": loss, "train_forced_accuracy": 100 * accuracy}

    def get_averaged_weights(self) -> Weights:
        return get_weights(self.model) | self.optimizer.get_named_views(self.optimizer.average)

    def release_memory(self) -> None:
        """Release the freed memory that each process retains between steps."""
        self.pool.map(release_freed_memory, [()] * self.config.shards)

    def get_checkpoint(self) -> tuple[Weights, Weights]:
        """Return the weights and the trainer state that resuming needs. Call this on every rank."""
        statistics = self.statistics.clone()
        self.group.all_reduce(statistics)
        local_lm_states = {
            f"carried/{shard_id}/{name}": tensor.cpu()
            for shard_id in self.shard_ids
            for name, tensor in self.lm_states.get(shard_id, {}).items()
        }
        trainer_state = self.optimizer.get_state() | {"sums": statistics}
        for lm_states in self.group.all_gather(local_lm_states):
            trainer_state |= lm_states
        return get_weights(self.model), trainer_state

    def _load_state(self, trainer_state: Weights) -> None:
        self.optimizer.load_state(self.model, trainer_state)
        if self.group.is_leader:  # the saved statistics are already summed over all ranks
            self.statistics.copy_(trainer_state["sums"])
        for key, tensor in trainer_state.items():
            if key.startswith("carried/"):
                _, shard_id, name = key.split("/", 2)
                self.lm_states.setdefault(int(shard_id), {})[name] = tensor.to(self.device)


def _count_outputs(sources: RaggedArray, targets: RaggedArray, processor: TextProcessor) -> np.ndarray:
    """Estimate how often each output [V] is a target."""
    stride = (len(targets.tokens) // _MAX_COUNTED_TOKENS) | 1  # odd, to avoid aliasing with lines of equal length
    counts = np.bincount(targets.tokens[::stride], minlength=len(processor.target))[: len(processor.target)]
    if processor.can_copy:
        counts[COPY_ID] += np.count_nonzero(processor.get_copy_ids(sources.tokens[::stride]))
    return counts
