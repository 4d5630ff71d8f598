"""The options of the built-in architectures, and the rules that select and validate those of the recurrent ones."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from ..errors import UserError
from .architecture import Options, RunContext
from .options import AUTO, format_flag, option
from .training import TrainConfig
from .training_defaults import MAX_PROFILED_PAIRS, clamp, estimate_run_length, select_hidden_size

_SOFT_ATTENTION_OPTIONS = ("label_smoothing", "sampled_outputs", "shortcut", "projection", "tie_embeddings")
_MAX_MONOTONIC_PAIRS = 50_000  # above this, monotonic attention is not worth its cost
_MIN_MONOTONIC_SOAP_TOKENS = 40_000  # below this, Adam's noisier updates generalize better


@dataclass(frozen=True)
class RecurrentConfig:
    """The options of a recurrent encoder-decoder, or of a language model, which is its decoder alone."""

    cell: Literal["lstm", "gru"] = option("lstm", "The type of recurrent cell.")
    bidirectional: bool = option(False, "Encode the source in both directions.")
    layers: int = option(1, "The number of layers in each of the encoder and the decoder.", 1, 16)
    hidden: int = option(
        AUTO, "The size of the hidden state; each direction of a bidirectional encoder has half.", 2, 8192
    )
    embedding: int = option(AUTO, "The size of the token embeddings.", 1, 8192)
    peek: Literal["none", "concat", "state"] = option(
        "none", "Give the encoder's final state to every decoder step, in its input (concat) or in its state (state)."
    )
    attention: Literal["auto", "none", "bilinear", "additive", "monotonic"] = option(
        "none", "The type of attention; monotonic attention only moves forward, which suits character-level tasks."
    )
    copy: bool = option(False, "Let the decoder copy source tokens, including those unseen in training.")
    members: int = option(AUTO, "The number of models to train in parallel and decode as an ensemble.", 1, 16)
    input_feeding: bool = option(False, "Feed each decoder step the previous step's attention output.")
    shortcut: bool = option(False, "Add the source embeddings to the attention values, if their sizes match.")
    projection: bool = option(False, "Add a tanh layer before the output layer.")
    tie_embeddings: bool = option(
        False, "Share the target embeddings with the output layer, which reduces the model's size."
    )
    dropout: float = option(AUTO, "The dropout probability of hidden units.", 0, 0.95)
    embedding_dropout: float = option(AUTO, "The dropout probability of embeddings and encoder outputs.", 0, 0.95)

    def __post_init__(self) -> None:
        if self.bidirectional and self.hidden % 2:
            raise UserError(f"--hidden must be even for a bidirectional encoder, not {self.hidden}.")
        if self.input_feeding and self.attention == "none":
            raise UserError("--input-feeding requires attention. Select an attn-* architecture.")
        if self.copy and self.attention == "none":
            raise UserError("--copy requires attention. Select an attn-* architecture.")
        if self.attention == "monotonic" and (self.input_feeding or self.peek != "none"):
            raise UserError("--attention monotonic excludes --input-feeding and --peek. Remove one of the flags.")


@dataclass(frozen=True)
class TransformerConfig:
    layers: int = option(1, "The number of layers in each of the encoder and the decoder.", 1, 48)
    hidden: int = option(AUTO, "The hidden size of each layer.", 2, 8192)
    heads: int = option(4, "The number of attention heads in each transformer layer.", 1, 128)
    dropout: float = option(AUTO, "The dropout probability of each block's output.", 0, 0.95)

    def __post_init__(self) -> None:
        if self.hidden % (2 * self.heads):
            raise UserError(f"--hidden ({self.hidden}) must be a multiple of twice --heads ({self.heads}).")


def select_recurrent_defaults(options: Options, context: RunContext, selects_copying: bool = False) -> Options:
    """Select defaults from the data. With `selects_copying`, select --copy even if the user has set --attention."""
    data, selected = context.data, dict[str, Any]()
    if selects_copying or options["attention"] == "auto":
        selected |= _select_attention_and_copying(options, context)
    options = {**options, **selected}
    if options["attention"] == "monotonic":
        selected |= _select_monotonic_defaults(options, context)
    elif options["attention"] == "none" and "hidden" not in options and not data.is_character_level:
        selected["hidden"] = select_hidden_size(options, context, scale=1.5)  # one vector must hold a whole sentence

    # Augmentation makes a model rely on copying letters, and not on memorizing them. Less data needs more of it.
    if options["copy"] and data.is_character_level and not all(data.subword_sides):
        selected["token_dropout"] = round(clamp(0.15 * (10_000 / data.token_count) ** 0.6, 0.02, 0.15), 2)
        selected["stem_swap"] = 0.5 if data.joint and data.pair_count <= 2000 else 0.0
    return selected


def _select_attention_and_copying(options: Options, context: RunContext) -> dict[str, Any]:
    data, attention = context.data, options["attention"]
    if attention == "auto":
        needs_soft_attention = options["input_feeding"] or options["peek"] != "none"
        needs_soft_attention |= any(map(context.user_options.get, _SOFT_ATTENTION_OPTIONS))
        suits_monotonic = data.is_monotonic and data.pair_count <= _MAX_MONOTONIC_PAIRS
        attention = "monotonic" if suits_monotonic and not needs_soft_attention else "bilinear"
    has_copies = data.is_copy_heavy or all(data.subword_sides)  # sentences always have numbers and names
    uses_copying = attention != "none" and has_copies and data.pair_count <= MAX_PROFILED_PAIRS
    selected = {"attention": attention, "copy": context.user_options.get("copy", uses_copying)}
    # If letters map to each other, as in bidirectional transliteration, a shared embedding would conflate them.
    if data.joint and data.is_character_level and not data.is_copy_heavy and data.pair_count <= MAX_PROFILED_PAIRS:
        selected["tie_embeddings"] = False
    return selected


def _select_monotonic_defaults(options: Options, context: RunContext) -> dict[str, Any]:
    """Select a small model, which converges early, and spend the remaining budget on additional members."""
    data, budget, token_count = context.data, context.budget, context.data.token_count
    hidden_size = options.get("hidden") or (128 if token_count < 100_000 else 192)
    optimizer = options.get("optimizer", "adam" if token_count < _MIN_MONOTONIC_SOAP_TOKENS else "soap")
    member_tokens = max(30 * token_count, min(120_000, 100 * token_count))  # for one member to converge
    if budget.time_limit:
        total_tokens = budget.time_limit * replace(context.machine, precision="fp32").relative_speed * 24_000
    elif budget.epochs:
        total_tokens = budget.epochs * token_count
    else:
        total_tokens = min(6 * member_tokens, max(3_000_000, 10 * token_count))
    member_count = options.get("members", 1)
    if not ("members" in options or budget.steps or budget.epochs or "batch_size" in options):
        affordable_counts = (count for count in (2, 4) if total_tokens >= count * member_tokens)
        member_count = max([1, *(count for count in affordable_counts if options.get("shards", count) % count == 0)])

    # Each member's batch has at least ten lines, and grows with the square root of the token count.
    scale = 3.5 if optimizer == "soap" else 1.0  # SOAP learns as much from fewer and larger batches
    member_batch = scale * clamp(max(token_count**0.5, 10 * token_count / data.pair_count), 100, 1000)
    batch_tokens = member_count * int(round(member_batch, -1))
    run = estimate_run_length(options, context, total_tokens, batch_tokens, member_count)
    dropout_scale = min(1.0, (10_000 / token_count) ** 0.2)
    return dict.fromkeys(_SOFT_ATTENTION_OPTIONS, 0) | {
        "steps": run.step_count,
        "hidden": hidden_size,
        "embedding": hidden_size // 2,
        "members": member_count,
        "optimizer": optimizer,
        "batch_tokens": batch_tokens,
        "lr": run.scale_learning_rate(min(0.02, 0.01 * (128 / hidden_size) ** 1.5)),
        "weight_decay": round(min(0.1 * scale, 0.25, 1000 / run.step_count), 3),
        "dropout": round(dropout_scale * clamp(0.12 * (run.log_epochs - 2), 0.1, 0.4), 2),
        "embedding_dropout": round(dropout_scale**2 * clamp(0.1 * (run.log_epochs - 2.2), 0, 0.3), 2),
        "validations": int(clamp(run.step_count * scale / 1000, 2, 6)),
    }


def _check_shard_count(shard_count: int, member_count: int) -> None:
    if shard_count % member_count:
        raise UserError(f"--shards {shard_count} must be a multiple of --members {member_count}.")


def validate_recurrent_config(config: RecurrentConfig, training: TrainConfig, context: RunContext) -> None:
    _check_shard_count(training.shards, config.members)
    if config.attention == "none" and context.user_options.get("shortcut") and not training.init_from:
        raise UserError("--shortcut requires attention. Select an attn-* architecture, or remove --shortcut.")
    if config.attention != "monotonic":
        return
    if ignored_flags := [format_flag(name) for name in _SOFT_ATTENTION_OPTIONS if context.user_options.get(name)]:
        raise UserError(
            f"{ignored_flags[0]} does not apply to --attention monotonic. Remove it, or add --attention bilinear."
        )
    if context.data.reverse:
        raise UserError("--attention monotonic reads the source forwards. Preprocess without --reverse.")


@dataclass(frozen=True)
class TaggerConfig:
    hidden: int = option(AUTO, "The hidden size of the encoder, half of which goes to each direction.", 2, 8192)
    embedding: int = option(AUTO, "The size of the character embeddings.", 1, 8192)
    members: int = option(AUTO, "Train this many models in parallel, which then decode as an ensemble.", 1, 16)
    dropout: float = option(AUTO, "The dropout rate of the encoder's outputs.", 0, 0.95)
    embedding_dropout: float = option(AUTO, "The dropout rate of the embeddings.", 0, 0.95)

    def __post_init__(self) -> None:
        if self.hidden % 2:
            raise UserError(f"--hidden must be even for a bidirectional encoder, not {self.hidden}.")


_DECODER_OPTIONS = ("label_smoothing", "sampled_outputs", "token_dropout", "stem_swap", "tf_start", "tf_schedule")


def select_tagger_defaults(options: Options, context: RunContext) -> Options:
    """The lookup already holds the frequent words, so a small network suffices, and converges in about ten epochs."""
    budget, character_count = context.budget, context.data.token_count
    hidden_size = 64 if character_count < 300_000 else 128
    member_characters = max(600_000, min(10 * character_count, 5_000_000 + character_count))
    total_characters = 2.0 * member_characters
    if budget.time_limit:
        characters_per_second = 10_000_000 / options.get("hidden", hidden_size)  # on two cores
        total_characters = (
            budget.time_limit * replace(context.machine, precision="fp32").relative_speed * characters_per_second
        )
    elif budget.epochs:
        total_characters = budget.epochs * character_count
    has_spare_time = total_characters >= 20 * character_count and not (budget.steps or budget.epochs)
    is_divisible = options.get("shards", 2) % 2 == options.get("batch_size", 2) % 2 == 0
    member_count = options.get("members", 2 if has_spare_time and is_divisible else 1)
    batch_tokens = 1500 * max(2, member_count)
    run = estimate_run_length(options, context, total_characters, batch_tokens, member_count)
    dropout = round(clamp(0.15 * (run.log_epochs - 2), 0.1, 0.5), 2)
    return {
        "steps": run.step_count,
        "hidden": hidden_size,
        "embedding": 48,
        "members": member_count,
        "batch_tokens": batch_tokens,
        "lr": run.scale_learning_rate(0.01),
        "weight_decay": round(min(dropout, 1500 / run.step_count), 3),
        "dropout": dropout / 2,
        "embedding_dropout": dropout,
        "label_smoothing": 0.0,
        "sampled_outputs": 0,
        "cooccurrence": False,
        "validations": 5,
    }


def validate_tagger_config(config: TaggerConfig, training: TrainConfig, context: RunContext) -> None:
    _check_shard_count(training.shards, config.members)
    if ignored_flags := [format_flag(name) for name in _DECODER_OPTIONS if context.user_options.get(name)]:
        raise UserError(f"{ignored_flags[0]} does not apply to an edit tagger. Remove it, or add --arch attn-bilstm.")
