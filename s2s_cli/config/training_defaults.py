"""Select the training settings that the user has not given, from the data's size, the budget and the machine."""

import math
from typing import Any, NamedTuple

from .architecture import Architecture, DataProfile, Options, RunContext
from .options import convert_options, extract_config, get_options
from .training import Budget, TrainConfig, merge_options

FINE_TUNING_RATE = 0.25  # multiplies the learning rate under --init-from
MAX_PROFILED_PAIRS = 200_000  # above this, the plain model is the best choice, as it is the fastest


class Settings(NamedTuple):
    model: Any  # an instance of the architecture's config
    training: TrainConfig
    budget: Budget


class RunLength(NamedTuple):
    step_count: float
    log_epochs: float  # log2 of each member's passes over the data. Each doubling needs more regularization

    def scale_learning_rate(self, lr: float) -> float:
        """Longer runs take smaller steps."""
        return lr * min(1.0, (3000 / self.step_count) ** 0.3)


def select_settings(architecture: Architecture, context: RunContext) -> Settings:
    """In order of priority: the user's options, `select_defaults`, the preset, declared defaults, and general rules."""
    declared_options = get_options(TrainConfig) | get_options(architecture.config)
    defaults = {name: option.default for name, option in declared_options.items()}
    preset = convert_options(architecture.preset, architecture.config, TrainConfig)
    options = {name: v for name, v in (defaults | merge_options(preset, context.user_options)).items() if v is not None}
    has_fixed_lr = "lr" in options

    explicit_names = {name for name, value in context.user_options.items() if value != "auto"}
    if context.budget != Budget():
        explicit_names |= get_options(Budget).keys()
    selected = architecture.select_defaults(options, context)
    options |= {name: value for name, value in selected.items() if name not in explicit_names}
    options = _select_general_defaults(options, context, architecture.lr_scale) | options

    if "init_from" in options and "lr" not in context.user_options:  # also where the preset has fixed it
        options["lr"] *= FINE_TUNING_RATE
    if not has_fixed_lr:
        options["lr"] = float(f"{options['lr']:.2g}")
    budget = Budget(steps=options["steps"]) if context.budget == Budget() else context.budget
    settings = Settings(extract_config(architecture.config, options), extract_config(TrainConfig, options), budget)
    architecture.validate(settings.model, settings.training, context)
    return settings


def _select_general_defaults(options: Options, context: RunContext, lr_scale: float) -> dict[str, Any]:
    data, budget, member_count = context.data, context.budget, options.get("members", 1)
    is_cpu = context.machine.device_type == "cpu"
    hidden_size = options.get("hidden") or select_hidden_size(options, context)
    member_tokens = _estimate_training_tokens(data, budget, _get_nominal_seconds(options, context), hidden_size)

    # SOAP learns as much from fewer and larger batches. Batches grow with the data, hold at least 16 lines, and leave
    # a time limit enough updates.
    scale = 1.6 if options.get("optimizer", "soap") == "soap" else 1.0
    member_batch = scale * max(4 * data.token_count**0.43, 16 * data.token_count / data.pair_count)
    if budget.time_limit:
        member_batch = min(member_batch, member_tokens * scale**2 / 1500)
    batch_tokens = member_count * int(round(clamp(member_batch, 200, 4000), -2))
    total_tokens = member_tokens if budget.epochs else member_count * member_tokens
    run = estimate_run_length(options, context, total_tokens, batch_tokens, member_count)

    weight_decay = min(0.1 * scale, 1000 / run.step_count)
    if data.lm:  # without a source or label smoothing, it overfits sooner
        weight_decay *= clamp(run.log_epochs, 1, 2.5)
    embedding_size = min(hidden_size, 64) if data.is_character_level else min(2 * hidden_size, 256)
    return {
        "steps": run.step_count,
        "hidden": hidden_size,
        "embedding": hidden_size if data.lm else embedding_size,
        "members": member_count,
        "optimizer": "soap",
        "batch_tokens": batch_tokens,
        "round_batches": is_cpu,
        "shards": member_count
        if member_count > 1 or not is_cpu
        else _select_shard_count(options, context, batch_tokens),
        "lr": run.scale_learning_rate(lr_scale * min(0.02, 2.5 / hidden_size)),
        "weight_decay": round(weight_decay, 3),
        "dropout": round(clamp(0.075 * run.log_epochs, 0.1, 0.35), 2),
        "embedding_dropout": round(clamp(0.1 * (run.log_epochs - 2.2), 0, 0.25), 2),
        "token_dropout": 0.0,
        "stem_swap": 0.0,
        "label_smoothing": 0.0 if data.lm else 0.1,
        "sampled_outputs": 1024 if is_cpu else 0,
        "cooccurrence": not data.is_character_level,  # a few letters are soon learned anyway
        "validations": int(clamp(run.step_count / 300, 2, 10)),
        "patience": 4 if budget == Budget() else 0,
    }


def estimate_run_length(
    options: Options, context: RunContext, total_tokens: float, batch_tokens: int, member_count: int
) -> RunLength:
    """Without a budget, the run takes the steps that `total_tokens` need. `options` may override `batch_tokens`."""
    data, budget = context.data, context.budget
    batch = options.get("batch_tokens", batch_tokens)
    if "batch_size" in options:
        batch = options["batch_size"] * (options["window"] if data.lm else data.token_count / data.pair_count)
    update_tokens = batch * options["accumulate"] * context.machine.worker_count
    step_count = budget.steps or max(1.0, total_tokens / update_tokens)
    if budget == Budget():
        step_count = options.get("steps") or max(400, int(round(total_tokens / update_tokens, -2)))
    return RunLength(step_count, math.log2(max(1.0, step_count * update_tokens / member_count / data.token_count)))


def select_hidden_size(options: Options, context: RunContext, scale: float = 1.0) -> int:
    """Larger for more data, times `scale`, and smaller if the time limit is too short to train that size."""
    if context.data.lm and "embedding" in options:  # it is tied to the output layer
        return options["embedding"]
    token_count = context.data.token_count
    max_size = scale * clamp(256 * (token_count / 450_000) ** 0.2, 256 if token_count > 30_000 else 192, 512)
    return 64 * round(clamp(256 * (_get_nominal_seconds(options, context) / 150) ** (1 / 3), 128, max_size) / 64)


def _get_nominal_seconds(options: Options, context: RunContext) -> float:
    """Return the time limit as seconds on two cores, for one layer of one member."""
    seconds = (context.budget.time_limit or math.inf) * context.machine.relative_speed
    return seconds / options.get("layers", 1) / options.get("members", 1)


def _estimate_training_tokens(data: DataProfile, budget: Budget, nominal_seconds: float, hidden_size: int) -> float:
    if budget.time_limit:
        tokens_per_second = 20_000 if data.is_character_level or data.lm else 13_000  # at a hidden size of 256
        return nominal_seconds * tokens_per_second * (256 / hidden_size) ** 1.5
    if budget.epochs:
        return budget.epochs * data.token_count
    # Without a budget, small data gets up to 100 epochs, and large data 3.
    return clamp(220_000 * data.token_count**0.25, 3 * data.token_count, 100 * data.token_count)


def _select_shard_count(options: Options, context: RunContext, batch_tokens: int) -> int:
    """One for each core, while each has 280 tokens. The count must divide --batch-size."""
    max_count = int(clamp(min(context.machine.core_count, options.get("batch_tokens", batch_tokens) // 280), 2, 8))
    return max(count for count in range(1, max_count + 1) if options.get("batch_size", count) % count == 0)


def clamp(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
