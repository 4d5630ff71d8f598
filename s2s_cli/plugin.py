"""The public names for architecture plugins, and a conformance check for their tests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .config.architecture import Architecture, DataProfile, MachineProfile, Options, RunContext
from .config.options import AUTO, convert_options, get_options, option
from .config.training import Budget, TrainConfig
from .config.training_defaults import select_settings
from .data.tokenizers import EOS_ID, PAD, SPECIAL_TOKENS
from .errors import UserError
from .models.interface import Memory, Model, State, Targets, Vocabulary, per_hypothesis, select_rows
from .models.interface import SourceBatch as Batch
from .models.layers import Dropout, Head
from .models.weights import get_weights, load_weights
from .registry import validate_plugin

__all__ = [
    "AUTO", "PAD", "Architecture", "Batch", "Dropout", "Head", "Memory", "Model", "RunContext", "State",
    "Targets", "UserError", "Vocabulary", "check_architecture", "option", "per_hypothesis",
]  # fmt: skip

_VOCABULARY = Vocabulary(source=17, target=23)
_SOURCE_LENGTHS = (6, 1, 4)


def check_architecture(architecture: Architecture, **options: Any) -> None:
    """Raise AssertionError, naming the violated rule, unless a small model with `options` conforms to `Model`."""

    def make_error(rule: str) -> AssertionError:
        return AssertionError(f"{architecture.name} violates this rule: {rule}.")

    def assert_close(rule: str, actual: Tensor, expected: Tensor) -> None:
        if actual.shape != expected.shape or not torch.allclose(actual, expected, atol=1e-4):
            raise make_error(rule)

    def make_batch(sources: Tensor) -> Batch:
        return Batch(sources, copy_ids=sources if architecture.uses_copying(config) else None)

    try:
        validate_plugin(architecture, architecture.origin)
    except (TypeError, UserError) as error:
        raise AssertionError(f"s2s would reject {architecture.name}: {error}") from error
    config = _select_config(architecture, options)
    vocabulary = replace(_VOCABULARY, source=0) if architecture.lm else _VOCABULARY
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, frozen_model = (architecture.model_class()(config, vocabulary).eval() for _ in range(2))
    lengths = (0, 0, 0) if architecture.lm else _SOURCE_LENGTHS
    sources, tokens = _make_random_inputs(lengths)
    batch = make_batch(sources)

    tag_mask = (sources != PAD) & (torch.arange(sources.shape[1]) == sources.shape[1] - 1)  # only the last column
    for submodel in model.train().get_submodels():
        memory, state = submodel.start(replace(batch, are_tags=tag_mask))
        features, _ = submodel.advance(tokens, memory, state)
        memory_indices = _get_memory_indices(features, memory)
        submodel.loss(features.flatten(0, 1), memory, memory_indices, Targets(tokens.flatten()))[0].backward()
    if unused := [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]:
        raise make_error(f"every parameter gets a gradient ({unused[0]})")

    model.eval()
    with torch.no_grad():
        expected, _ = _compute_log_probs(model, tokens, *model.start(batch))

        memory, state = model.start(batch)
        steps = []
        for column in tokens.split(1, 1):
            step, state = _compute_log_probs(model, column, memory, state)
            steps.append(step)
        assert_close("one call on T tokens equals T calls on one", torch.cat(steps, 1), expected)

        for row, length in enumerate(lengths):
            unpadded_batch = make_batch(sources[None, row, :length])
            actual, _ = _compute_log_probs(model, tokens[None, row], *model.start(unpadded_batch))
            assert_close("padding and other rows do not change a result", actual[0], expected[row])

        # As in beam search: two beams each for the last and the first sentence, after the second has finished.
        rule = "rows can be reordered, and beams share their sentence's Memory (see per_hypothesis)"
        memory, state = model.start(batch)
        _, state = model.advance(tokens[:, :2], memory, state)
        beam_indices, sentence_indices = torch.tensor([2, 2, 0, 0]), torch.tensor([2, 0])
        try:
            memory, state = select_rows(memory, sentence_indices), select_rows(state, beam_indices)
            actual, _ = _compute_log_probs(model, tokens[beam_indices, 2:], memory, state)
        except (RuntimeError, IndexError) as error:
            raise make_error(rule) from error
        assert_close(rule, actual, expected[beam_indices, 2:])

        try:
            _compute_log_probs(model, tokens, *model.start(Batch(sources)))
        except (AttributeError, KeyError, TypeError) as error:
            raise make_error("copy_ids may be None, as it is in a batch with nothing to copy") from error

        load_weights(frozen_model, get_weights(model))
        frozen_model.freeze()
        actual, _ = _compute_log_probs(frozen_model, tokens, *frozen_model.start(batch))
        assert_close("a frozen model with the same weights gives the same results", actual, expected)


def _select_config(architecture: Architecture, user_options: Options) -> Any:
    """Select the model config as `train` does, through the architecture's `select_defaults` and `validate`."""

    def select_defaults(options: Options, context: RunContext) -> Options:
        selected = architecture.select_defaults(options, context)
        if unknown := selected.keys() - {"steps", *get_options(architecture.config), *get_options(TrainConfig)}:
            raise AssertionError(f"select_defaults of {architecture.name} returns the unknown option {min(unknown)}.")
        return selected

    user_options = convert_options(user_options, architecture.config, TrainConfig)
    data = DataProfile(pair_count=1000, token_count=10_000, vocabulary_size=_VOCABULARY.target, lm=architecture.lm)
    context = RunContext(user_options, Budget(steps=100), data, MachineProfile("cpu", 1, "fp32"))
    return select_settings(replace(architecture, select_defaults=select_defaults), context).model


def _make_random_inputs(lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return padded sources [B, S] with the given `lengths`, and decoder inputs [B, 5]."""
    rng = np.random.default_rng(0)
    sources = torch.from_numpy(rng.integers(len(SPECIAL_TOKENS), _VOCABULARY.source, (len(lengths), max(lengths))))
    sources[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = PAD
    tokens = torch.from_numpy(rng.integers(len(SPECIAL_TOKENS), _VOCABULARY.target, (len(lengths), 5)))
    tokens[:, 0] = EOS_ID
    return sources, tokens


def _compute_log_probs(model: Model, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
    """Return the next-token log-probabilities [B, T, V] after tokens [B, T], and the new state."""
    features, state = model.advance(tokens, memory, state)
    log_probs = model.log_probs(features.flatten(0, 1), memory, _get_memory_indices(features, memory))
    return log_probs[:, EOS_ID:].unflatten(0, tokens.shape), state  # ids below EOS_ID are never generated


def _get_memory_indices(features: Tensor, memory: Memory) -> Tensor:
    """Return the row of `memory` for each of the B * T vectors in features [B, T, D]."""
    sentence_count = min(map(len, memory.values()), default=len(features))
    return torch.arange(sentence_count).repeat_interleave(features.shape[0] * features.shape[1] // sentence_count)
