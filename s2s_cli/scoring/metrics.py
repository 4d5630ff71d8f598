"""Compute BLEU, chrF and the token metrics for training, `score` and `compare`.

Every metric is a function of summed per-line statistics, which makes bootstrap resampling cheap.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from operator import eq
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein
from sacrebleu.metrics import BLEU, CHRF

from ..config.generation import MetricConfig
from ..data.edits import is_editing_task
from ..data.ngrams import compute_bleu_statistics, compute_chrf_statistics
from ..data.text import collect_lines, get_text, normalize_line
from ..errors import UserError
from ..progress import Listener, format_count
from .analysis import Analysis, Edits, GroupScore, count_edits
from .changes import CHANGE_METRICS, count_changes, keeps_source_words

METRICS = ("bleu", "chrf", "chrf_plus_plus", "exact_match", "token_accuracy", "token_error_rate", "length_ratio")
_CHRF_SCORERS = {"chrf": CHRF(), "chrf_plus_plus": CHRF(word_order=2)}
_MIN_SENTENCE_WORDS = 4  # BLEU is 0 on shorter lines
_MIN_EXACT_MATCH_PERCENT = 30  # below this, chrF is the per-line metric of sentences
_MAX_PHONEME_CHARACTERS = 4
_NGRAM_BLOCK_CHARACTERS = 30_000  # n-grams are sorted in blocks that fit the CPU cache
_TOKENIZATION_PATTERN = re.compile(r"@@ |▁|&apos;|&quot;|\w \.$")  # artifacts of BPE, SentencePiece and Moses


@dataclass(frozen=True)
class Scores:
    """Corpus-level metrics, in percent except for `length_ratio` and `perplexity`. None means not applicable."""

    bleu: float | None = None
    chrf: float | None = None
    chrf_plus_plus: float | None = None
    exact_match: float | None = None
    token_accuracy: float | None = None
    token_error_rate: float | None = None
    length_ratio: float | None = None  # of the outputs to the references
    word_error_rate: float | None = None  # for editing tasks; it can exceed 100
    change_precision: float | None = None  # of the outputs' changes to their sources
    change_recall: float | None = None
    correct_words_changed: float | None = None  # of the source words that the references keep
    signature: str = ""
    perplexity: float | None = None
    main_metric: str = "perplexity"
    lines: int = 0  # number of scored lines
    seen_in_training: int | None = None  # lines of the split whose source the model was trained on, where known
    lexicon_rows_excluded: int | None = None  # rows of --lexicon that would have leaked the scored split
    analysis: Analysis | None = None


def _select_bleu_tokenizer(text: str) -> str:
    """Select by the script of `text`, so that the result depends on neither a language name nor optional packages."""
    letter_count = len(re.findall(r"[^\W\d_]", text))
    unspaced_count = len(re.findall("[가-힣ぁ-ヿ\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]", text))
    han_count = len(re.findall("[一-鿿]", text))
    if 3 * (unspaced_count + han_count) <= letter_count:
        return "13a"
    return "char" if 10 * unspaced_count > han_count else "zh"


def _are_targets_short(lines: Sequence[str], uses_spaces: bool) -> bool:
    """Return whether `lines` are words, numbers or pronunciations, which are scored by exact match, not sentences."""
    if not uses_spaces:
        return sum(map(len, lines)) < 2 * _MIN_SENTENCE_WORDS * len(lines)
    words = [word for line in lines for word in line.split()]
    has_short_words = sum(len(word) <= 2 for word in words) >= 0.8 * len(words)
    has_small_vocabulary = len(set(words)) < min(200, len(words) / 8)
    words_per_line = len(words) / len(lines)
    are_phonemes = (has_short_words or has_small_vocabulary) and words_per_line < 30
    return words_per_line < _MIN_SENTENCE_WORDS or are_phonemes


def normalize_text(text: str, lowercase: bool) -> str:
    """Return `text` in the form in which it is scored."""
    return normalize_line(text).lower() if lowercase else normalize_line(text)


class Scorer:
    def __init__(
        self, references: Sequence[Sequence[str]], config: MetricConfig | None = None, sources: Sequence[str] = ()
    ) -> None:
        """`references` has a list for each line, in which blanks are ignored. Editing tasks need `sources`."""
        self.config = config = config or MetricConfig()
        if not references:
            raise UserError("The references are empty, so there is nothing to score.")
        self.references = [list(filter(None, map(self._normalize, texts))) or [""] for texts in references]
        self.sources, stride = sources, len(self.references) // 2000 + 1
        sample = [lines[0] for lines in self.references[::stride]]
        sample_pairs = list(zip(map(self._normalize, map(get_text, sources[::stride])), sample))
        self._keeps_source_words = keeps_source_words(sample_pairs)
        script_tokenizer = _select_bleu_tokenizer("".join(sample))
        self.uses_word_tokens = 2 * sum(" " in line for line in sample) >= len(sample)
        self.has_short_targets = _are_targets_short(sample, uses_spaces=script_tokenizer == "13a")
        self.is_editing_task = is_editing_task(sample_pairs)
        tokenizer = script_tokenizer if config.bleu_tokenizer == "auto" else config.bleu_tokenizer
        try:
            self.bleu = BLEU(tokenize=tokenizer, force=True)
        except RuntimeError:
            raise UserError(
                f"--bleu-tokenizer {tokenizer} requires an extra. In the s2s checkout: pip install '.[{tokenizer[:2]}]'"
            ) from None
        reference_counts = set(map(len, self.references))
        self.bleu.num_refs = reference_counts.pop() if len(reference_counts) == 1 else -1  # -1 is shown as "var"
        # Several metrics share these counts.
        self._get_ngram_counts = lru_cache(3)(self._count_ngrams)
        self._get_change_counts = lru_cache(1)(self._count_changes)

    @property
    def main_metric(self) -> str:
        return "word_error_rate" if self.is_editing_task else "exact_match" if self.has_short_targets else "chrf"

    @property
    def change_metrics(self) -> Sequence[str]:
        return CHANGE_METRICS if self.is_editing_task or self._keeps_source_words else ()

    def _normalize(self, line: str) -> str:
        return normalize_text(line, self.config.lowercase)

    def compute_statistics(self, metric: str, outputs: Sequence[str]) -> np.ndarray:
        """Return the sufficient statistics [lines, counts] of `metric` for `outputs`."""
        if len(outputs) != len(self.references):
            raise UserError(
                f"There are {format_count(len(outputs), 'output')} for "
                f"{format_count(len(self.references), 'reference')}. "
                "Each reference needs its output on the same line, blank if there is none."
            )
        if metric in CHANGE_METRICS:
            return self._get_change_counts(tuple(outputs))[:, CHANGE_METRICS.index(metric)]
        if metric == "length_ratio":  # BLEU's and chrF's statistics both start with the two lengths
            return self.compute_statistics("bleu" if self.uses_word_tokens else "chrf", outputs)[:, :2]
        if metric != "bleu" and metric not in _CHRF_SCORERS:
            lines = zip(map(self._normalize, outputs), self.references)
            return np.array([self._compute_line_statistics(metric, *line) for line in lines])
        counts = self._get_ngram_counts("bleu" if metric == "bleu" else "chrf", tuple(outputs))
        if metric == "chrf_plus_plus":
            counts = list(map(np.dstack, zip(counts, self._get_ngram_counts(metric, tuple(outputs)))))
        if metric != "bleu":
            counts = [_select_best_reference(_CHRF_SCORERS[metric], group_counts) for group_counts in counts]
        return np.concatenate(counts)[np.argsort(np.concatenate(self._groups))]

    @cached_property
    def _groups(self) -> list[np.ndarray]:
        """The indices of the lines that have equally many references, whose n-grams are counted together."""
        reference_counts = np.fromiter(map(len, self.references), int)
        return [np.flatnonzero(reference_counts == count) for count in np.unique(reference_counts)]

    def _count_ngrams(self, metric: str, outputs: tuple[str, ...]) -> list[np.ndarray]:
        """Return the counts of each of `_groups`. For chrF++, they are only those that it adds to chrF's."""
        count_block = {
            "bleu": lambda block: compute_bleu_statistics(block, self._tokenize_for_bleu),
            "chrf": compute_chrf_statistics,
            "chrf_plus_plus": _count_word_ngrams,
        }[metric]
        texts = [[self._normalize(output), *references] for output, references in zip(outputs, self.references)]
        return [_count_in_blocks(count_block, [texts[index] for index in group]) for group in self._groups]

    def _count_changes(self, outputs: tuple[str, ...]) -> np.ndarray:
        """Return [lines, len(CHANGE_METRICS), 2]."""
        lines = zip(self.sources, outputs, self.references)
        return np.array([
            count_changes(self._normalize(get_text(source)).split(), *_split_words(self._normalize(output), references))
            for source, output, references in lines
        ])  # fmt: skip

    def _tokenize_for_bleu(self, line: str) -> list[str]:
        """Tokenize `line`. 13a has no rule that spans a space, so it is called per word, for more cache hits."""
        parts = line.split(" ") if self.bleu.tokenizer_signature == "13a" else [line]
        return " ".join(map(self.bleu.tokenizer, parts)).split()

    def _compute_line_statistics(self, metric: str, output: str, references: list[str]) -> tuple[int, int]:
        if metric == "exact_match":
            return output in references, 1
        tokenize = _split_words if metric == "word_error_rate" else self._tokenize_with_reference
        output_tokens, reference_tokens = tokenize(output, references)
        if metric in ("token_error_rate", "word_error_rate"):
            return Levenshtein.distance(output_tokens, reference_tokens), len(reference_tokens)
        return sum(map(eq, output_tokens, reference_tokens)), max(len(output_tokens), len(reference_tokens))

    def _tokenize_with_reference(self, output: str, references: list[str]) -> tuple[Sequence[str], Sequence[str]]:
        """Return the tokens of `output` and those of the closest of `references`."""
        if self.uses_word_tokens:
            return _split_words(output, references)
        return output, select_closest_reference(output, references)

    def find_edits(self, outputs: Sequence[str]) -> Edits:
        """Count token edits, or character edits if the targets are a few long words, as in inflection."""
        lines = list(zip(map(self._normalize, outputs), self.references))
        words = [word for _, references in lines for word in references[0].split()]
        if self.has_short_targets and sum(map(len, words)) > _MAX_PHONEME_CHARACTERS * len(words):
            return count_edits((output, select_closest_reference(output, references)) for output, references in lines)
        return count_edits(self._tokenize_with_reference(*line) for line in lines)

    def find_reference(self, output: str, references: Sequence[str]) -> str:
        """Return the non-blank reference that is closest to `output`, in the tokens and letter case that are scored."""

        def compute_distance(reference: str) -> tuple[int, int]:
            texts = [self._normalize(output), self._normalize(reference)]
            tokens = [text.split() if self.uses_word_tokens else text for text in texts]
            return Levenshtein.distance(*tokens), texts[0] != texts[1]

        return min(filter(normalize_line, references), key=compute_distance, default="")

    def find_reference_rank(self, candidates: Sequence[str], line_index: int) -> int | None:
        """Return the index of the first of `candidates` that equals a reference of the line at `line_index`."""
        return next(
            (rank for rank, text in enumerate(candidates) if self._normalize(text) in self.references[line_index]), None
        )

    def compute_outcomes(self, metric: str, statistics: np.ndarray) -> np.ndarray:
        """Return per-line scores [lines] from 0 to 1, which are what a confidence estimates."""
        return np.array([self.compute_score(metric, counts) / 100 for counts in statistics])

    def select_line_metric(self, outputs: Sequence[str]) -> str:
        """Select exact match for single lines, except for translated sentences, where it is rare."""
        is_rarely_exact = (
            self.main_metric == "chrf"
            and self.compute_metrics(outputs, ["exact_match"])["exact_match"] < _MIN_EXACT_MATCH_PERCENT
        )
        return "chrf" if is_rarely_exact else "exact_match"

    def compute_score(self, metric: str, totals: np.ndarray) -> float:
        if scorer := self.bleu if metric == "bleu" else _CHRF_SCORERS.get(metric):
            return min(100.0, scorer._compute_score_from_stats(totals.tolist()).score)
        score = (1 if metric == "length_ratio" else 100) * float(totals[0]) / max(float(totals[1]), 1)
        return min(100.0, score) if metric == "token_error_rate" else score

    def compute_metrics(self, outputs: Sequence[str], metrics: Sequence[str] = METRICS) -> dict[str, float]:
        return {
            metric: self.compute_score(metric, self.compute_statistics(metric, outputs).sum(0)) for metric in metrics
        }

    @property
    def signature(self) -> str:
        bleu = self.bleu.get_signature().format()
        bleu = bleu.replace("case:mixed", "case:lc") if self.config.lowercase else bleu
        tokens = "word" if self.uses_word_tokens else "char"
        return f"{bleu}|chrf:nc6-nw0-beta2|tokens:{tokens}|unicode:nfc|blank-ref:missing"

    def score(self, outputs: Sequence[str]) -> Scores:
        """Return every metric that applies. A change metric whose denominator is 0 does not."""
        change_metrics = [name for name in self.change_metrics if self.compute_statistics(name, outputs)[:, 1].any()]
        values = self.compute_metrics(outputs, list(dict.fromkeys([*METRICS, self.main_metric, *change_metrics])))
        return Scores(**values, signature=self.signature, main_metric=self.main_metric, lines=len(outputs))  # type: ignore[arg-type]


def select_closest_reference[Tokens: Sequence[str]](output: Tokens, references: Sequence[Tokens]) -> Tokens:
    """Select by edit distance to `output`, which is in characters for strings and in words for lists."""
    if len(references) == 1:
        return references[0]
    return min(references, key=lambda reference: Levenshtein.distance(output, reference))


def _split_words(output: str, references: list[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the words of `output` and those of the closest of `references`."""
    words = output.split()
    return words, select_closest_reference(words, [reference.split() for reference in references])


def _count_word_ngrams(texts: Sequence[Sequence[str]]) -> np.ndarray:
    """Return what `compute_chrf_statistics` does, but for the word unigrams and bigrams of chrF++."""
    tokenize = _CHRF_SCORERS["chrf_plus_plus"]._remove_punctuation
    pair_counts = compute_bleu_statistics([(output, text) for output, *others in texts for text in others], tokenize)
    output_totals, reference_totals = np.maximum(pair_counts.T[:2, :, None] - np.arange(2), 0)
    counts = np.dstack([output_totals * (reference_totals > 0), reference_totals, pair_counts[:, 2:4]])
    return counts.reshape(len(texts), len(texts[0]) - 1, -1)


def _count_in_blocks(
    count_block: Callable[[Sequence[Sequence[str]]], np.ndarray], texts: Sequence[Sequence[str]]
) -> np.ndarray:
    block_indices = np.cumsum([sum(map(len, line)) for line in texts]) // _NGRAM_BLOCK_CHARACTERS
    boundaries = [0, *np.flatnonzero(np.diff(block_indices)) + 1, len(texts)]
    return np.concatenate([count_block(texts[start:end]) for start, end in pairwise(boundaries)])


def _select_best_reference(scorer: CHRF, counts: np.ndarray) -> np.ndarray:
    """Reduce `counts` [lines, references, counts] to those of each line's highest-scoring reference."""
    if counts.shape[1] == 1:
        return counts[:, 0]
    scores = [list(map(scorer._compute_f_score, line.tolist())) for line in counts]
    return counts[np.arange(len(counts)), np.argmax(scores, 1)]


def score_text(hyp: Iterable[str], ref: Iterable[Any], config: MetricConfig, listener: Listener) -> Scores:
    """Score the lines `hyp` against `ref`: a list of lines, or one such list for each reference file."""
    items = list(ref)
    is_one_file = not items or any(isinstance(item, str) for item in items)
    reference_files = [collect_lines(items)] if is_one_file else [collect_lines(lines) for lines in items]
    outputs = collect_lines(hyp)
    if any(map(has_columns, (outputs, *reference_files))):
        raise UserError("Every line has a tab, so these are rows of a table. Pass each column as a separate list.")
    if len({len(lines) for lines in reference_files}) != 1:
        line_counts = " and ".join(f"{len(lines):,}" for lines in reference_files)
        raise UserError(f"The references have {line_counts} lines. Each needs one line for each output.")

    tokenized_count = sum(bool(_TOKENIZATION_PATTERN.search(line.rstrip())) for line in outputs)
    if tokenized_count >= 100 or 2 * tokenized_count > len(outputs):
        listener.note(
            f"The outputs look tokenized: {tokenized_count:,} have subword markers or a space before the final period. "
            "Detokenize them, or the scores cannot be compared with published ones."
        )
    scorer = Scorer(list(zip(*reference_files)), config)
    scores = scorer.score(outputs)
    if not config.details:
        return scores
    metric = scorer.select_line_metric(outputs)
    overall = GroupScore(scores.lines, getattr(scores, metric))
    return replace(scores, analysis=Analysis(metric, overall, scorer.find_edits(outputs)))


def has_columns(lines: Sequence[str]) -> bool:
    """Return whether every non-blank line has a tab, and at least one has text on both sides of it."""
    return all("\t" in line for line in lines if line.strip()) and any("\t" in line.strip() for line in lines)
