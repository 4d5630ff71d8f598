"""Exact hard monotonic attention (Wu and Cotterell 2019), with copying.

Each decoder step is aligned to one source position, which never decreases. The step generates a token, or copies the
one at that position. The alignment is latent: the model keeps a distribution over positions and marginalizes over all
alignments. That distribution is part of the State, so every search algorithm works unchanged.

Shapes: B rows, T target steps, S source positions, J jump types, V outputs.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from ...config.models import RecurrentConfig
from ...data.tokenizers import COPY_ID, EOS_ID, FILLER_ID, PAD, UNK_ID
from ..interface import Memory, Model, SourceBatch, State, Targets, Vocabulary, encode_count, per_hypothesis
from ..kernels import disable_autocast, split_steps
from ..layers import Dropout
from .alignment import EPSILON, JointLayer, TransitionMatrix, normalize_sum
from .decoder import Decoder
from .layer import SideInput
from .model import Encoder

_TAG_SCALE = 0.3  # keeps the sum of several tag embeddings from saturating tanh


class MonotonicModel(Model):
    has_small_operations = True

    def __init__(self, config: RecurrentConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        hidden_size, embedding_size = config.hidden, config.embedding
        source_embedding = nn.Embedding(vocabulary.source, embedding_size)
        target_embedding = source_embedding if vocabulary.joint else nn.Embedding(vocabulary.target, embedding_size)
        self.encoder = Encoder(config, source_embedding)
        self.decoder = Decoder(replace(config, attention="none", copy=False, projection=False), target_embedding)
        self.dropout = Dropout(config.dropout)
        # The summed tag embeddings are an input to the encoder and the decoder at every step, and to the joint layer.
        self.gate_sizes = [self.encoder.layers[0].gate_size, self.decoder.layers[0].gate_size]
        self.tag_gates = nn.Linear(embedding_size, sum(self.gate_sizes), bias=False)
        # Each outputs a vector for the joint layer, and a query or a key that scores a jump's destination.
        self.step_vectors = nn.Linear(hidden_size + embedding_size, 2 * embedding_size)
        self.position_vectors = nn.Linear(hidden_size + embedding_size, 2 * embedding_size)
        self.joint_layer = JointLayer(embedding_size, vocabulary.target, config.copy)
        self.head = self.joint_layer.head

    def start(self, source: SourceBatch) -> tuple[Memory, State]:
        embedding, embedding_dropout = self.encoder.tokens.embedding, self.encoder.tokens.dropout
        is_text, tags = ~source.padding, None
        if source.are_tags is not None:
            is_text = is_text & ~source.are_tags
            tags = torch.tanh(_TAG_SCALE * (embedding(source.tokens) * source.are_tags[..., None]).sum(1))

        # The text without tags, between sentinels: the decoder starts at the first, and may emit a suffix at the last.
        lengths = is_text.sum(1, keepdim=True)
        text = _add_sentinels(source.tokens, lengths, FILLER_ID, EOS_ID)
        copy_ids = torch.zeros_like(source.tokens) if source.copy_ids is None else source.copy_ids
        encoder_tag_input, decoder_tag_input = self._make_tag_inputs(tags)
        encoded, states = self.encoder(SourceBatch(text), encoder_tag_input)
        vectors = self.position_vectors(torch.cat([self.dropout(encoded), embedding_dropout(embedding(text))], -1))

        memory, state = self.decoder.start(encoded, text == PAD, states)
        memory["positions"], memory["keys"] = vectors.chunk(2, -1)
        memory["real"] = text != PAD  # the position mask
        memory["copy_ids"] = _add_sentinels(copy_ids, lengths, PAD, PAD)
        if decoder_tag_input:
            memory["tags"], memory["gates"] = decoder_tag_input.vectors, nn.functional.linear(*decoder_tag_input)
        memory["slots"] = encode_count(source.slot_count, text)  # the number of extended-vocabulary ids
        # The column of each position in the attention map. A sentinel uses that of the adjacent token.
        memory["shown_in"] = (torch.arange(text.shape[1], device=text.device).minimum(lengths) - 1).clamp(min=0)
        memory["columns"] = encode_count(source.tokens.shape[1], text)
        # The previous step's prior over positions, and its output probabilities at each position.
        state["prior"] = _make_initial_prior(memory)
        state["outputs"] = torch.zeros(*text.shape, self.head.outputs, dtype=torch.float32, device=text.device)
        return memory, state

    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """Return next-token probabilities [B, T, V + extended ids] as the features.

        In training, return the step vectors instead: `loss` has the targets, so it needs no full distribution.
        """
        tags = per_hypothesis(memory["tags"], len(tokens)) if "tags" in memory else None
        input_tokens = tokens.masked_fill(tokens >= self.head.outputs, UNK_ID)
        hidden, new_state = self.decoder(input_tokens, memory, state, self._make_tag_inputs(tags)[1])
        if tags is None:
            vectors = self.step_vectors(nn.functional.pad(hidden, (0, self.tag_gates.in_features)))
        else:
            vectors = self.step_vectors(torch.cat([hidden, tags[:, None].expand(-1, tokens.shape[1], -1)], -1))
        if self.training and torch.is_grad_enabled():
            return vectors, new_state
        probs, alignment_state = self._compute_next_token_probs(vectors, tokens, memory, state)
        return probs, new_state | alignment_state

    def _make_tag_inputs(self, tags: Tensor | None) -> Sequence[SideInput | None]:
        """Return the side inputs of the encoder and the decoder."""
        if tags is None:
            return None, None
        weights = self.tag_gates.weight.split(self.gate_sizes)
        return [SideInput(tags, weight) for weight in weights]

    def _compute_next_token_probs(
        self, vectors: Tensor, tokens: Tensor, memory: Memory, state: State
    ) -> tuple[Tensor, State]:
        # The first token is the previous step's output, which turns that step's prior into a posterior.
        layer, copy_ids = self.joint_layer, per_hypothesis(memory["copy_ids"], len(tokens))
        posterior = normalize_sum(state["prior"] * layer.compute_emissions(state["outputs"], tokens[:, :1], copy_ids))
        next_tokens = tokens.roll(-1, 1)  # the last step's token is unknown

        chunk_size, prob_chunks, prior_chunks = layer.get_chunk_size(copy_ids.numel()), [], []
        for vector_chunk, token_chunk in zip(split_steps(vectors, chunk_size), split_steps(next_tokens, chunk_size)):
            output_probs, jump_weights, position_weights = self.predict_cells(vector_chunk, memory)
            with disable_autocast(tokens):
                emissions = layer.compute_emissions(output_probs, token_chunk[..., None], copy_ids[:, None])
                transitions = TransitionMatrix(jump_weights, position_weights)
                priors, (*_, posterior) = transitions.forward(posterior, emissions)
                probs = self._marginalize_positions(priors, output_probs, copy_ids, memory["slots"].shape[1])
            prob_chunks.append(probs)
            prior_chunks.append(priors)

        priors = torch.cat(prior_chunks, 1)
        source_columns = per_hypothesis(memory["shown_in"], len(tokens))[:, None].expand_as(priors)
        attention = priors.new_zeros(*tokens.shape, memory["columns"].shape[1]).scatter_add_(2, source_columns, priors)
        new_state = {"prior": priors[:, -1], "outputs": output_probs[:, -1], "attention": attention}
        return torch.cat(prob_chunks, 1), new_state

    def predict_cells(self, vectors: Tensor, memory: Memory) -> tuple[Tensor, Tensor, Tensor]:
        """Return output probabilities [B, T, S, V], jump weights [B, T, S, J] and position weights [B, T, S]."""
        sentence_count, position_count = memory["real"].shape
        shape = *vectors.shape[:2], position_count
        vectors = vectors.reshape(sentence_count, -1, vectors.shape[-1])  # group the beams of each sentence
        step_vectors, queries = vectors.chunk(2, -1)
        output_probs, jump_logits = self.joint_layer(step_vectors[:, :, None] + memory["positions"][:, None])
        position_weights = self._compute_position_weights(queries, memory)
        return output_probs.view(*shape, -1), jump_logits.exp().view(*shape, -1), position_weights.view(shape)

    def _compute_position_weights(self, queries: Tensor, memory: Memory) -> Tensor:
        """Score each position as the destination of each step's jump."""
        scores = (queries @ memory["keys"].mT).float() / self.head.features**0.5
        position_mask = memory["real"][:, None]
        return (scores.masked_fill(~position_mask, -torch.inf).softmax(-1) + 1e-6) * position_mask

    def _marginalize_positions(self, priors: Tensor, output_probs: Tensor, copy_ids: Tensor, slot_count: int) -> Tensor:
        """Average `output_probs` under `priors`. Copy probability goes to `copy_ids`; search never selects PAD."""
        probs = (priors[:, :, None] @ output_probs)[:, :, 0]
        if not self.joint_layer.can_copy:
            return probs
        is_generated = torch.arange(self.head.outputs, device=probs.device) != COPY_ID
        probs = nn.functional.pad(probs * is_generated, (0, slot_count))
        return probs.scatter_add(2, copy_ids[:, None].expand_as(priors), priors * output_probs[..., COPY_ID])

    def log_probs(self, features: Tensor, memory: Memory, lines: Tensor, normalise: bool = True) -> Tensor:
        in_vocabulary = torch.arange(features.shape[1], device=features.device) < self.head.outputs
        return (features + EPSILON * in_vocabulary).log()  # other lines' extended-vocabulary ids stay at -inf

    def loss(self, features: Tensor, memory: Memory, lines: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Ignore label smoothing. A prediction counts as correct if the target's probability exceeds 0.5."""
        lengths = lines.bincount()
        step_mask = torch.arange(int(lengths.max()), device=lines.device) < lengths[:, None]  # [B, T]
        tokens = targets.tokens.new_zeros(step_mask.shape).masked_scatter_(step_mask, targets.tokens)
        vectors = features.new_zeros(*step_mask.shape, features.shape[1]).index_put((step_mask,), features)
        step_vectors, queries = vectors.chunk(2, -1)

        scores = self.joint_layer.score_all_cells(step_vectors, memory["positions"], tokens, memory["copy_ids"]).exp()
        position_weights = self._compute_position_weights(queries, memory)
        with disable_autocast(lines):
            emissions, jump_weights = scores.split([1, scores.shape[-1] - 1], -1)
            transitions, prior = TransitionMatrix(jump_weights, position_weights), _make_initial_prior(memory)
            log_likelihood, probs = transitions.compute_log_likelihood(prior, emissions.squeeze(-1), step_mask)
        return -log_likelihood, torch.stack([-log_likelihood.detach(), (probs > 0.5).sum()])

    def freeze(self) -> None:
        self.encoder.freeze()
        self.decoder.freeze()


def _make_initial_prior(memory: Memory) -> Tensor:
    """Return a distribution [B, S] with all its mass on the start sentinel."""
    prior = torch.zeros_like(memory["real"], dtype=torch.float32)
    prior[:, 0] = 1
    return prior


def _add_sentinels(tokens: Tensor, lengths: Tensor, start_id: int, end_id: int) -> Tensor:
    """Return the first `lengths` [B, 1] tokens of each row between `start_id` and `end_id`, padded on the right."""
    max_length = tokens.shape[1] if is_exporting() else int(lengths.max())  # a graph's shapes cannot depend on data
    text = tokens[:, :max_length].masked_fill(torch.arange(max_length, device=tokens.device) >= lengths, PAD)
    padded = nn.functional.pad(nn.functional.pad(text, (1, 0), value=start_id), (0, 1), value=PAD)
    return padded.scatter(1, lengths + 1, end_id)
