"""Convert search options into token constraints, and apply them at each step.

Shapes: N active hypotheses, t steps so far. `query_ids` [N] is the query of each hypothesis, and `history` [N, t] holds
its tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..config.generation import SearchConfig
from ..data.processor import MAX_TOKENS, TextProcessor
from ..data.ragged import RaggedArray
from ..data.spans import SURROGATE
from ..data.text import normalize_line
from ..data.tokenizers import EOS_ID, SPECIAL_TOKENS, SUBWORD_KINDS, UNK_ID, Tokenizer
from ..errors import UserError
from .inputs import InputEncoder
from .selection import Candidates, RowTokens, Sampler, Selection

SentenceIndex = tuple[int, int]  # a line's index in the input, and a sentence's index in that line
_NO_TOKENS = np.zeros(0, int)
_COVERAGE_PENALTY = 8.0  # nats for each number, name or protected span that an output omits


class Query(NamedTuple):
    """The input and the constraints for one sentence, or for one sample of it."""

    source: np.ndarray
    copy_texts: Sequence[str]  # the text of each extended-vocabulary id
    copy_ids: np.ndarray  # the target id of each occurrence of a number, name or protected span in the source
    prefix: np.ndarray  # tokens that the output must start with
    min_length: int
    max_length: int
    seed: tuple[int, ...]  # of a separate random stream, so that samples are independent of the batch


class QueryBuilder:
    """Converts the options in a SearchConfig to token ids and lengths."""

    def __init__(self, config: SearchConfig, encoder: InputEncoder) -> None:
        target = encoder.processor.target
        self.config, self.processor, self.length_rule = config, encoder.processor, encoder.length_rule
        self.banned_ids = np.array(
            target.get_forbidden_ids()
            + [token_id for token in config.ban for token_id in _get_banned_ids(token, self.processor)]
        )
        self.prefix_text, self.prefix = "", _NO_TOKENS
        if config.prefix:
            self.prefix_text = encoder.normalize_targets([normalize_line(config.prefix)])[0]
            self.prefix = self._encode_prefix(self.prefix_text, target)

    def build_query(
        self, tokens: np.ndarray, copy_texts: Sequence[str], index: SentenceIndex, sample_index: int
    ) -> Query:
        config, (line_index, sentence_index) = self.config, index
        if self.processor.lm:  # the line is a prompt, which the length limits exclude
            source, prefix, prompt_length = _NO_TOKENS, tokens, len(tokens)
        else:  # --prefix starts the line, not each of its sentences
            source, prefix, prompt_length = tokens, self.prefix if sentence_index == 0 else _NO_TOKENS, 0
        if copy_texts and len(prefix):  # the prefix may contain a number or name from the source
            prefix = self.processor.encode_targets([self.prefix_text], [copy_texts])[0][:-1]
        max_length = config.max_length
        if max_length is None:
            max_length = max(
                config.min_length, self.length_rule.get_max_length(len(source)) + len(prefix) - prompt_length
            )
        seed = config.seed, line_index, sample_index, sentence_index
        copy_ids = _NO_TOKENS
        if copy_texts and (self.processor.source.kind in SUBWORD_KINDS or SURROGATE.search("".join(copy_texts))):
            copy_ids = self.processor.get_copy_ids(source[source >= len(self.processor.source)])
        return Query(
            source, copy_texts, copy_ids, prefix, prompt_length + config.min_length, prompt_length + max_length, seed
        )

    def _encode_prefix(self, text: str, target: Tokenizer) -> np.ndarray:
        if self.processor.lm:
            raise UserError("A language model's prefix is its input line. Remove --prefix, and pass the text as input.")
        prefix = target.encode([text])[0]
        if UNK_ID in prefix:
            raise UserError(
                f"--prefix contains {target.find_unseen(text)[0]!r}, which is not in the target vocabulary."
            )
        if np.isin(prefix, self.banned_ids).any():
            raise UserError(f"--prefix {text!r} contains a token that --ban forbids. Remove one of the two flags.")
        if len(prefix) > (self.config.max_length or MAX_TOKENS):
            raise UserError(f"--prefix has {len(prefix)} tokens, which exceeds the output limit. Raise --max-length.")
        return prefix


def _get_banned_ids(token: str, processor: TextProcessor) -> list[int]:
    """Return the ids for `--ban token`. A subword is banned both word-initially and word-internally."""
    token, target = normalize_line(token), processor.target
    spellings = {token, "▁" + token} if target.kind in SUBWORD_KINDS else {token}
    if ids := [
        token_id
        for token_id, piece in enumerate(target.pieces)
        if piece in spellings and token_id >= len(SPECIAL_TOKENS)
    ]:
        return ids
    if any(token in copy_texts for copy_texts in processor.find_copy_strings([token, f"a {token}"])):
        return []  # outside the vocabulary, so it can only be copied
    pieces = " ".join(target.pieces[token_id] for token_id in target.encode([token])[0])
    raise UserError(f"--ban takes a single token, but this model tokenizes {token!r} as: {pieces}")


class LogitProcessors:
    def __init__(self, queries: list[Query], builder: QueryBuilder, scored: bool) -> None:
        """Unless `scored` is set, greedy search skips normalizing the logits, which saves a fifth of its time."""
        self.config, self.banned_ids = builder.config, builder.banned_ids
        self.normalize = scored or self.config.beam_size > 1
        self.prefixes = RaggedArray.from_rows([query.prefix for query in queries])
        self.min_length = np.array([query.min_length for query in queries])
        self.max_length = np.array([query.max_length for query in queries])
        self.rngs = [np.random.default_rng(query.seed) for query in queries] if self.config.sample else []
        copy_ids = RaggedArray.from_rows([query.copy_ids for query in queries])
        self.extended_ids = np.array(sorted(set(copy_ids.tokens.tolist())), int)
        self.source_counts = _count_occurrences(self.extended_ids, copy_ids.pad_rows(np.arange(len(queries))))
        # Most steps lie between these two, and skip the length and prefix checks.
        self.first_free_step = max(self.min_length.max(), self.prefixes.lengths.max())
        self.first_capped_step = self.max_length.min()

    def build_selection(self, query_ids: np.ndarray, history: np.ndarray) -> Selection:
        step = history.shape[1]
        forbidden, required = _find_repeated_ngrams(history, self.config.no_repeat_ngram), RowTokens()
        if step < self.first_free_step:
            forbidden = forbidden.concatenate(self._forbid_early_eos(query_ids, step))
            required = self._get_prefix_tokens(query_ids, step)
        eos_penalties = None
        if len(self.extended_ids):
            exhausted, missing_counts = self._check_copy_coverage(query_ids, history)
            forbidden = forbidden.concatenate(exhausted)
            if self.config.beam_size > 1:  # without alternatives in a beam, the penalty would only prolong the output
                eos_penalties = _COVERAGE_PENALTY * missing_counts
        sampler = Sampler(self.config, [self.rngs[query] for query in query_ids]) if self.config.sample else None
        return Selection(
            self.config.beam_size, self.banned_ids, forbidden, required, eos_penalties, sampler, self.normalize
        )

    def enforce_max_length(
        self, candidates: Candidates, selection: Selection, query_ids: np.ndarray, step: int
    ) -> np.ndarray:
        """Force EOS in `candidates` for hypotheses at their maximum length. Return the mask [N] of those truncated."""
        if step < self.first_capped_step:
            return np.zeros(len(query_ids), bool)
        at_max_length = step >= self.max_length[query_ids]
        capped = at_max_length & (candidates.tokens[:, 0] != EOS_ID)
        candidates.tokens[at_max_length] = EOS_ID
        candidates.log_probs[at_max_length] = -np.inf
        candidates.log_probs[at_max_length, 0] = candidates.eos_log_probs[at_max_length]
        if selection.eos_penalties is not None:
            candidates.log_probs[at_max_length, 0] -= selection.eos_penalties[at_max_length]
        return capped

    def _forbid_early_eos(self, query_ids: np.ndarray, step: int) -> RowTokens:
        too_short = np.flatnonzero(step < self.min_length[query_ids])
        return RowTokens(too_short, np.full(len(too_short), EOS_ID))

    def _check_copy_coverage(self, query_ids: np.ndarray, history: np.ndarray) -> tuple[RowTokens, np.ndarray]:
        """Return the extended-vocabulary ids that reached their source count, and the number still missing [N].

        The model reads all of these ids as UNK_ID, so it cannot count them itself.
        """
        expected_counts, missing_counts = self.source_counts[query_ids], np.zeros(len(query_ids), np.float32)
        rows = np.flatnonzero(expected_counts.any(1))
        written_counts = _count_occurrences(self.extended_ids, history[rows])
        missing_counts[rows] = ((written_counts == 0) & (expected_counts[rows] > 0)).sum(1)
        exhausted_rows, exhausted_columns = np.nonzero(written_counts >= expected_counts[rows])
        return RowTokens(rows[exhausted_rows], self.extended_ids[exhausted_columns]), missing_counts

    def _get_prefix_tokens(self, query_ids: np.ndarray, step: int) -> RowTokens:
        in_prefix = np.flatnonzero(step < self.prefixes.lengths[query_ids])
        return RowTokens(in_prefix, self.prefixes.tokens[self.prefixes.starts[query_ids[in_prefix]] + step])


def _find_repeated_ngrams(history: np.ndarray, ngram_size: int) -> RowTokens:
    """Return the tokens that would complete an n-gram that is already in `history`."""
    step = history.shape[1]
    if not 0 < ngram_size <= step:
        return RowTokens()
    ngrams = np.lib.stride_tricks.sliding_window_view(history, ngram_size, axis=1)  # [N, t - size + 1, size]
    context = history[:, None, step - ngram_size + 1 :]
    rows, positions = np.nonzero((ngrams[:, :, :-1] == context).all(2))
    return RowTokens(rows, ngrams[rows, positions, -1])


def _count_occurrences(tokens: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Count each of `tokens` [K] in each of `rows` [N, t], and return [N, K]."""
    return (rows[:, :, None] == tokens).sum(1)
