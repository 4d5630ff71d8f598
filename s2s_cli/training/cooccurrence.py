"""Initialize embeddings from co-occurrence counts, so that training need not learn what counting provides.

Tokens with the same neighbors get similar vectors, which factorize the matrix of positive pointwise mutual information
(PPMI; Levy and Goldberg 2014). A source token is also initialized near the target tokens that it co-occurs with.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from ..data.ragged import RaggedArray
from ..data.tokenizers import UNK_ID

_MAX_TOKENS, _MAX_LINES, _MAX_CONTEXTS = 1_000_000, 80_000, 40_000  # these bound time and memory
_WINDOW_SIZE = 2  # neighbors on each side of a token
_RIDGE_PENALTY, _SOLVER_ITERATIONS = 3.0, 6
# The scale of each component of a new vector, relative to the random initialization.
_RANDOM_SCALE, _TARGET_PPMI_SCALE, _SOURCE_PPMI_SCALE, _TRANSLATION_SCALE = 0.3, 2.0, 1.0, 2.5


@torch.no_grad()
def initialize_embeddings(
    source: nn.Embedding | None, target: nn.Embedding | None, sources: RaggedArray, targets: RaggedArray
) -> None:
    """Initialize both tables in place, unless one is frozen. `source` may be `target`, or None in a language model."""
    if target is None or not all(table.weight.requires_grad for table in (source, target) if table is not None):
        return
    stride = max(len(sources.tokens) // _MAX_TOKENS, len(targets.tokens) // _MAX_TOKENS, len(targets) // _MAX_LINES) + 1
    sample_mask = np.arange(len(targets)) % stride == 0
    targets = _replace_extended_ids(targets.select_rows(sample_mask), target)
    if source is None:
        _initialize_from_ppmi(target, targets.tokens, _TARGET_PPMI_SCALE)
        return

    sources = _replace_extended_ids(sources.select_rows(sample_mask), source)
    if source is target:
        _initialize_from_ppmi(target, np.concatenate([sources.tokens, targets.tokens]), _TARGET_PPMI_SCALE)
    else:
        _initialize_from_ppmi(target, targets.tokens, _TARGET_PPMI_SCALE)
        _initialize_from_ppmi(source, sources.tokens, _SOURCE_PPMI_SCALE)
    translations = _fit_ridge(_count_tokens(sources, source), _count_tokens(targets, target) @ target.weight)
    if source is target:  # a token that is also an output keeps its target embedding
        translations[targets.tokens] = 0
    source.weight.add_(translations, alpha=_TRANSLATION_SCALE)


@dataclass
class _SparseMatrix:
    """A matrix in coordinate format: `values` at (`rows`, `columns`), sorted by row."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    row_count: int
    column_count: int

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Multiply with `embedding_bag`, which is several times faster than torch's sparse matmul."""
        offsets = torch.from_numpy(np.searchsorted(self.rows, np.arange(self.row_count)))
        columns, values = torch.from_numpy(self.columns), torch.from_numpy(self.values)
        return nn.functional.embedding_bag(columns, dense.contiguous(), offsets, mode="sum", per_sample_weights=values)

    @cached_property
    def transposed(self) -> _SparseMatrix:
        columns, order = (tensor.numpy() for tensor in torch.from_numpy(self.columns).sort(stable=True))
        return _SparseMatrix(columns, self.rows[order], self.values[order], self.column_count, self.row_count)


def _replace_extended_ids(lines: RaggedArray, table: nn.Embedding) -> RaggedArray:
    """Replace extended-vocabulary ids, which refer to copied text, with `UNK_ID`."""
    tokens = np.where(lines.tokens < table.num_embeddings, lines.tokens, UNK_ID)
    return RaggedArray(tokens.astype(np.int64), lines.lengths)


def _count_tokens(lines: RaggedArray, table: nn.Embedding) -> _SparseMatrix:
    """Return the bag-of-tokens matrix [lines, V]."""
    rows = np.repeat(np.arange(len(lines)), lines.lengths)
    return _SparseMatrix(rows, lines.tokens, np.ones(len(rows), np.float32), len(lines), table.num_embeddings)


def _initialize_from_ppmi(table: nn.Embedding, tokens: np.ndarray, scale: float) -> None:
    vectors = _factorize_matrix(_compute_ppmi(tokens, table.num_embeddings), table.embedding_dim)
    vectors = nn.functional.normalize(vectors - vectors.mean(0), eps=1e-3) * table.embedding_dim**0.5
    seen_mask = torch.from_numpy(np.bincount(tokens, minlength=table.num_embeddings) > 0)[:, None]
    table.weight.copy_(_RANDOM_SCALE * table.weight + scale * table.weight.std() * vectors * seen_mask)


def _compute_ppmi(text: np.ndarray, vocabulary_size: int) -> _SparseMatrix:
    """Return the PPMI [V, contexts] of the ids in `text`. A context is a neighboring token at one signed distance."""
    context_count, flat_indices = 2 * _WINDOW_SIZE * vocabulary_size, []
    for distance in range(1, _WINDOW_SIZE + 1):
        left, right, offset = text[:-distance], text[distance:], 2 * (distance - 1) * vocabulary_size
        flat_indices += [left * context_count + offset + right, right * context_count + offset + vocabulary_size + left]
    unique_indices, counts = np.unique(np.concatenate(flat_indices), return_counts=True)
    tokens, contexts = np.divmod(unique_indices, context_count)
    token_counts, context_counts = np.bincount(tokens, counts), np.bincount(contexts, counts)
    expected_counts = (token_counts[tokens] + 1) * (context_counts[contexts] + 1) / counts.sum()
    pmi = np.log(counts / expected_counts) * counts / (counts + 1)  # a single co-occurrence gets half weight

    ranks = np.argsort(np.argsort(-context_counts, kind="stable"))[contexts]  # 0 for the most frequent context
    keep_mask, shape = (pmi > 0) & (ranks < _MAX_CONTEXTS), (vocabulary_size, min(context_count, _MAX_CONTEXTS))
    return _SparseMatrix(tokens[keep_mask], ranks[keep_mask], pmi[keep_mask].astype(np.float32), *shape)


def _factorize_matrix(matrix: _SparseMatrix, rank: int) -> Tensor:
    """Return U sqrt(S) [rows, rank] in a random basis, by randomized SVD (Halko, Martinsson and Tropp 2011)."""
    basis = torch.randn(matrix.row_count, rank)
    for _ in range(2):
        basis = matrix @ (matrix.transposed @ basis)
        basis = basis @ _compute_gram_power(basis, -0.5)  # orthonormal
    return basis @ _compute_gram_power(matrix.transposed @ basis, 0.25)


def _compute_gram_power(matrix: Tensor, exponent: float) -> Tensor:
    """Raise `matrix.T @ matrix` to `exponent`. Eigenvalues at the level of rounding error stay zero."""
    eigenvalues, eigenvectors = torch.linalg.eigh((matrix.T @ matrix).double())
    powers = torch.where(eigenvalues > 1e-6 * eigenvalues.max(), eigenvalues.abs() ** exponent, 0)
    return (eigenvectors * powers @ eigenvectors.T).float()


def _fit_ridge(inputs: _SparseMatrix, targets: Tensor) -> Tensor:
    """Return vectors [V, E] such that `inputs` [lines, V] @ vectors approximates the centered `targets` [lines, E].

    The solver is a few iterations of conjugate gradients, with the token counts as the preconditioner.
    """
    counts = np.bincount(inputs.columns, minlength=inputs.column_count)
    preconditioner = torch.from_numpy(counts + _RIDGE_PENALTY).float()[:, None]
    residual = inputs.transposed @ (targets - targets.mean(0))
    vectors, direction = torch.zeros_like(residual), residual / preconditioner
    error = (residual * direction).sum()
    for _ in range(_SOLVER_ITERATIONS):
        if error < 1e-12:
            break
        product = inputs.transposed @ (inputs @ direction) + _RIDGE_PENALTY * direction
        step_size = error / (direction * product).sum()
        vectors += step_size * direction
        residual -= step_size * product
        error, previous_error = (residual.square() / preconditioner).sum(), error
        direction = residual / preconditioner + error / previous_error * direction
    return vectors
