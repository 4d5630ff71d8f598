"""Migrate formats 1 and 2 in memory. A directory is rewritten only when training saves into it.

No other module checks a format number. They only handle absent keys and files, which users may also have removed.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..config.architecture import BUILT_IN_ORIGIN
from .manifests import ModelManifest
from .processor import TextProcessor
from .profile import LengthRule, TextProfile, has_case, is_space
from .text import ends_sentence
from .tokenizers import SPECIAL_TOKENS, SUBWORD_KINDS, Tokenizer

# Format 1 stored the optimizer state as flat vectors, in parameter declaration order. For the built-in models, these
# lists give that order for the components of parameter names.
_RECURRENT_ORDER = (
    "decoder head encoder tokens layers project peek_gates peek_context peek_state attention feed_gates "
    "input context attended hidden h c key query energy embedding output weight bias"
)
_TRANSFORMER_ORDER = (
    "target source encoder decoder encoder_norm decoder_norm head norms own cross feed_forward "
    "query pair output weight bias"
)
_MAX_COMMON_RANK = 50  # a whitespace character that ranks lower in a tokenizer's alphabet is treated as a typo


def select_usable_files(format_version: int, files: dict[str, str]) -> dict[str, str]:
    """Omit the macOS sidecar files that format 1 listed, and the hashes of exact sources that format 2 stored."""
    obsolete_names = {"train.src.hashes"} if format_version < 3 else set()
    return {name: digest for name, digest in files.items() if name not in obsolete_names and not name.startswith("._")}


def add_missing_options(manifest: ModelManifest) -> ModelManifest:
    """Set the options that older releases lacked to their former behavior, since a new run would infer them."""
    is_recurrent = manifest.origin == BUILT_IN_ORIGIN and manifest.arch != "transformer"
    model = {"members": 1} | manifest.model if is_recurrent else manifest.model
    former_defaults: dict[str, Any] = {
        "stem_swap": 0.0,
        "optimizer": "adam",
        "cooccurrence": False,
        "round_batches": False,
    }
    missing = {name: value for name, value in former_defaults.items() if getattr(manifest.training, name) is None}
    return replace(manifest, model=model, training=replace(manifest.training, **missing))


def upgrade_optimizer_state[Array: Any](
    format_version: int, manifest: ModelManifest, state: dict[str, Array], weights: dict[str, Array]
) -> dict[str, Array]:
    """Split format 1's flat vectors in `state` into one array per parameter. `weights` are the latest weights."""
    if format_version > 1:
        return state
    upgraded_state = dict(state)
    average, (first_moment, second_moment) = upgraded_state.pop("average"), upgraded_state.pop("moments")
    if manifest.origin == BUILT_IN_ORIGIN:
        order = _get_built_in_order(manifest.arch, weights)
    else:
        order = _infer_parameter_order(
            np.asarray(average), {name: np.asarray(values) for name, values in weights.items()}
        )
    start = 0
    for name in order:
        shape, end = weights[name].shape, start + math.prod(weights[name].shape)
        upgraded_state[f"average/{name}"] = average[start:end].reshape(shape)
        upgraded_state[f"first_moment/{name}"] = first_moment[start:end].reshape(shape)
        upgraded_state[f"second_moment/{name}"] = second_moment[start:end].reshape(shape)
        start = end
    return upgraded_state


def _get_built_in_order(arch: str, names: Iterable[str]) -> list[str]:
    parts = (_TRANSFORMER_ORDER if arch == "transformer" else _RECURRENT_ORDER).split()

    def get_sort_key(name: str) -> list[int]:
        return [int(part) if part.isdecimal() else parts.index(part) for part in name.split(".")]

    return sorted(names, key=get_sort_key)


def _infer_parameter_order(average: np.ndarray, weights: dict[str, np.ndarray]) -> list[str]:
    """Infer a plugin's parameter order, which its current source may no longer match.

    The running `average` stays close to the latest `weights`, so the next parameter is the one most similar to the next
    slice of `average`. Buffers and frozen parameters are not in `average`, and are never selected.
    """
    order, remaining_weights = [], dict(weights)
    while len(average):
        candidates = [name for name, values in remaining_weights.items() if 0 < values.size <= len(average)]
        order.append(max(candidates, key=lambda name: _compute_similarity(average, remaining_weights[name].ravel())))
        average = average[remaining_weights.pop(order[-1]).size :]
    return order


def _compute_similarity(average: np.ndarray, values: np.ndarray) -> float:
    """Return the log-likelihood ratio of "`average` starts with `values` plus noise" to "it is only noise"."""
    prefix, epsilon = average[: len(values)], 1e-20
    return len(values) * float(np.log((np.mean(prefix**2) + epsilon) / (np.mean((prefix - values) ** 2) + epsilon)))


def estimate_text_profile(processor: TextProcessor, length_rule: LengthRule) -> TextProfile:
    """Estimate the profile that format 1 did not store, from the tokenizers of `processor`."""
    # A summarizer, whose targets are under a third of its sources' length, needs its input unsplit.
    single_sentences = not processor.lm and length_rule.slope >= 0.5 and _is_trained_on_prose(processor.source)
    source_characters, target_characters = map(_estimate_seen_characters, (processor.source, processor.target))
    return TextProfile(None, single_sentences, source_characters, target_characters)


def _estimate_seen_characters(tokenizer: Tokenizer) -> str:
    alphabet = tokenizer.get_alphabet()
    return "".join([*filter(has_case, alphabet), *filter(is_space, alphabet[:_MAX_COMMON_RANK])])


def _is_trained_on_prose(tokenizer: Tokenizer) -> bool:
    """Return whether a sentence terminator outranks every digit, unlike in addresses, dates and arithmetic."""
    pieces = tokenizer.pieces[len(SPECIAL_TOKENS) :]
    if tokenizer.kind in SUBWORD_KINDS:
        by_frequency = list(tokenizer.get_alphabet())
    elif tokenizer.kind == "word" and sum(map(len, pieces)) >= 3 * len(pieces):  # shorter "words" are phonemes
        by_frequency = pieces
    else:
        return False
    for piece in by_frequency[: 2 * _MAX_COMMON_RANK]:
        if piece[0].isdigit():
            return False
        if ends_sentence(piece):
            return True
    return False
