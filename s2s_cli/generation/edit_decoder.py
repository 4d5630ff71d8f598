"""Decode with an edit tagger: label every character in one pass, and apply the edits that are likely enough.

Shapes: N characters of some lines, end to end; V labels.
"""

from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..config.generation import SearchConfig
from ..config.options import format_flag
from ..data.edit_lookup import CONTEXT_COUNT, KEEP_INDEX, Characters
from ..data.edit_processor import KEEP_ID, LOOKUP_ID, EditProcessor
from ..data.edits import Edit, align_edits
from ..data.manifests import EditPolicy
from ..data.processor import MAX_TOKENS, TextProcessor
from ..data.ragged import RaggedArray
from ..data.spans import PAIRED_TAG_SURROGATE, SURROGATE
from ..data.text import normalize_line
from ..data.tokenizers import PAD
from ..errors import UserError
from ..files import MAX_LINE_LENGTH
from .backend import Backend, run_in_batches
from .forced import ForcedResult, force_pairs
from .results import TOO_LONG_ERROR, Output, Result

_WINDOW_SIZE, _WINDOW_MARGIN = 1000, 100  # characters; a longer line is labeled in overlapping windows
_MIN_EDIT_PROBABILITY = 0.3  # below this, an edit damages a correct word about as often as it repairs a wrong one
_SUPPORTED_OPTIONS = {"beam", "greedy", "batch_size", "seed", "lexicon", "min_confidence", "protect", "glossary"}


class _Predictions(NamedTuple):
    """Each array is [N]."""

    edits: np.ndarray  # indices into the lookup's edits
    log_probs: np.ndarray  # of those edits
    keep_log_probs: np.ndarray


class EditDecoder:
    def __init__(self, backend: Backend, processor: TextProcessor, config: SearchConfig, policy: EditPolicy) -> None:
        assert isinstance(processor, EditProcessor)
        for option in fields(config):
            if option.name not in _SUPPORTED_OPTIONS and getattr(config, option.name) != option.default:
                raise UserError(
                    f"{format_flag(option.name)} does not apply to an edit tagger, which labels each character once "
                    "and has one output for each line. Remove it, or train with --arch attn-bilstm."
                )
        self.backend, self.processor, self.config, self.policy = backend, processor, config, policy

    def decode(self, lines: Sequence[str], scored: bool) -> list[Result]:
        """Return a result for each of `lines`. Unless `scored` is set, outputs have only their text."""
        length_error = f"longer than the limit of {MAX_LINE_LENGTH:,} characters"
        results = self._decode_valid(
            [normalize_line(line) if len(line) <= MAX_LINE_LENGTH else "" for line in lines], scored
        )
        return [
            result if len(line) <= MAX_LINE_LENGTH else Result(line[:100], [], [], length_error)
            for line, result in zip(lines, results)
        ]

    def _decode_valid(self, lines: list[str], scored: bool) -> list[Result]:
        if not any(lines):
            return [Result(line, [], []) for line in lines]
        edits, log_probs, keep_log_probs = self._predict_without_tags(lines)
        edit_probs = _get_word_probabilities(lines, log_probs)
        is_rejected = (edits != KEEP_INDEX) & (edit_probs < _MIN_EDIT_PROBABILITY * (self.policy == "tagger"))
        for match in SURROGATE.finditer("".join(lines)):  # only spaces may be added beside a protected span
            edit = self.processor.lookup.edits[edits[match.start()]]
            is_rejected[match.start()] |= edit.operation != "keep" or bool((edit.prefix + edit.suffix).strip())
        is_withheld = (edits != KEEP_INDEX) & ~is_rejected & (edit_probs < (self.config.min_confidence or 0))
        is_kept = is_rejected | is_withheld
        pieces = self.processor.lookup.apply_edits(lines, np.where(is_kept, KEEP_INDEX, edits))
        log_probs = np.where(is_kept, keep_log_probs, log_probs)

        results = []
        for line, (start, end) in zip(lines, pairwise(accumulate(map(len, lines), initial=0))):
            tokens, token_log_probs = (pieces[start:end], log_probs[start:end].tolist()) if scored else ([], [])
            log_prob = sum(token_log_probs)
            output = Output("".join(pieces[start:end]).strip(), log_prob, log_prob, tokens, token_log_probs)
            withheld_count = int(is_withheld[start:end].sum()) if self.config.min_confidence else 0
            results.append(Result(line, [output] if line else [], [], withheld_edits=withheld_count))
        return results

    def force(self, sources: Sequence[str], targets: Sequence[str]) -> tuple[list[Result], list[ForcedResult | None]]:
        """Score the edits from each of `sources` to its target. Return the results, and their scores."""
        sources, targets = (list(map(normalize_line, side)) for side in (sources, targets))
        errors = [TOO_LONG_ERROR if max(map(len, pair)) > MAX_TOKENS else None for pair in zip(sources, targets)]
        pairs = [("", "") if error else pair for pair, error in zip(zip(sources, targets), errors)]
        source_ids, labels = self.processor.encode_labels(pairs)
        scores, results = force_pairs(self.backend, source_ids, labels, labels.lengths > 0), []
        for source, target, error, forced in zip(sources, targets, errors, scores):
            if forced:
                pieces = list(map(Edit.apply, align_edits(source, target), source))
                log_prob = float(forced.log_probs.sum())
                results.append(
                    Result(source, [Output(target, log_prob, log_prob, pieces, forced.log_probs.tolist())], [])
                )
            else:
                results.append(Result(source, [], [], error or ("a target without a source" if target else None)))
        return results, scores

    def _predict_without_tags(self, lines: Sequence[str]) -> _Predictions:
        """Hide paired markup tags from the model, which then reads the words around them in their usual context."""
        tag_indices = [match.start() for match in PAIRED_TAG_SURROGATE.finditer("".join(lines))]
        if not tag_indices or len(tag_indices) == sum(map(len, lines)):
            return self._predict(lines)
        predictions = self._predict([PAIRED_TAG_SURROGATE.sub("", line) for line in lines])
        indices = tag_indices - np.arange(len(tag_indices))
        return _Predictions(*(np.insert(row, indices, value) for row, value in zip(predictions, (KEEP_INDEX, 0, 0))))

    def _predict(self, lines: Sequence[str]) -> _Predictions:
        windows, slices = [], []  # each window's text, and the part of it that is not margin
        for line in lines:
            for start in range(0, len(line), _WINDOW_SIZE):
                margin = min(start, _WINDOW_MARGIN)
                windows.append(line[start - margin : start + _WINDOW_SIZE + _WINDOW_MARGIN])
                slices.append(slice(margin, margin + _WINDOW_SIZE))

        def predict_batch(indices: np.ndarray) -> list[np.ndarray]:
            rows = self._predict_windows([windows[index] for index in indices])
            return [rows[row][slices[index]] for row, index in enumerate(indices)]

        lengths = np.fromiter(map(len, windows), int)
        columns = np.concatenate(run_in_batches(self.backend, predict_batch, lengths, 1, self.config.batch_size)).T
        return _Predictions(columns[0].astype(int), columns[1], columns[2])

    def _predict_windows(self, windows: list[str]) -> RaggedArray:
        """Return the columns of `_Predictions` for each character: [N, 3]."""
        sources, suggestions = self.processor.encode_with_suggestions(windows)
        padded = sources.pad_rows(np.arange(len(windows)))
        member_logits = np.array([logits[padded[..., 0] != PAD] for logits in self.backend.start(padded).get_logits()])
        member_probs = np.exp(member_logits - member_logits.max(-1, keepdims=True))
        probs = (member_probs / member_probs.sum(-1, keepdims=True)).mean(0)  # [N, V]
        labels = {
            "tagger": probs[:, LOOKUP_ID:].argmax(1) + LOOKUP_ID,
            "lookup": np.where((word_labels := sources.tokens[:, -CONTEXT_COUNT]) == PAD, KEEP_ID, word_labels),
            "identity": np.full(len(probs), KEEP_ID),
        }[self.policy]
        log_probs = np.log(np.column_stack([probs[np.arange(len(probs)), labels], probs[:, KEEP_ID]]) + 1e-30)
        return RaggedArray(
            np.column_stack([self.processor.decode_labels(labels, suggestions), log_probs]), sources.lengths
        )


def _get_word_probabilities(lines: Sequence[str], log_probs: np.ndarray) -> np.ndarray:
    """Return for each character the probability that all labels of its word are right, so a word is edited as a whole.

    A word is a run of cased letters and digits. Scripts without case may not separate words, so each letter is its own.
    """
    characters = Characters(lines)
    is_joining = characters.map(lambda character: character.islower() or character.isupper() or character.isdigit())
    words = (~(is_joining & np.roll(is_joining, 1))).cumsum()[characters.indices]
    return np.exp(np.bincount(words, log_probs))[words]
