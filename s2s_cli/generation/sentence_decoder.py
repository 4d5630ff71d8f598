"""Decode sentences: build their queries, search in batches, and collect a result for each."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np

from ..config.generation import SearchConfig
from ..data.batching import make_batch
from ..data.ngrams import count_pairwise_matches
from ..data.ragged import RaggedArray
from ..data.spans import SURROGATE
from ..data.text import normalize_line
from ..data.tokenizers import UNK_ID
from ..errors import UserError
from .backend import Backend, run_in_batches
from .constraints import LogitProcessors, Query, QueryBuilder, SentenceIndex
from .forced import force_batch
from .inputs import InputEncoder
from .results import Output, Result
from .search import Hypothesis, beam_search, get_length_penalty, select_distinct_hypotheses
from .spans import Alignment, MaskedSentence

_CHRF_BETA = 2  # chrF's weight of recall against precision


class SentenceDecoder:
    def __init__(self, backend: Backend, encoder: InputEncoder, config: SearchConfig, scored: bool) -> None:
        """Unless `scored` is set, outputs have only their text."""
        if config.attention and not backend.has_attention:
            raise UserError("This model has no attention weights. Remove --attention, or use an attn-* model.")
        self.backend, self.encoder, self.processor = backend, encoder, encoder.processor
        self.config, self.scored = config, scored
        self.builder = QueryBuilder(config, encoder)

    def decode(self, sentences: list[str], sentence_indices: list[SentenceIndex]) -> list[Result]:
        """Return a result for each of `sentences`. Its outputs have each of the sentence's surrogates once."""
        if self.processor.lm or not SURROGATE.search("".join(sentences)):
            return self._decode_inputs(sentences, sentence_indices, {})
        sources, inputs, masked = list(map(self.encoder.clean_source, sentences)), list(sentences), {}
        can_copy = bool(self.processor.find_copy_strings([""]))
        for index, source in enumerate(sources):
            text, tab, tags = source.partition("\t")
            if SURROGATE.search(text):
                masked[index] = MaskedSentence(text, can_copy)
                inputs[index] = masked[index].model_input + tab + tags if masked[index].has_text else ""
        results = self._decode_inputs(inputs, sentence_indices, masked)
        for index, sentence in masked.items():
            outputs = results[index].outputs
            if not sentence.has_text:
                output_count = 1 if self.config.mbr else self.config.samples
                outputs = [Output(sentence.sentence, 0.0, 0.0, [sentence.sentence], [0.0])] * output_count
            unseen = [symbol for symbol in results[index].unseen if not SURROGATE.search(symbol)]
            results[index] = dataclasses.replace(results[index], source=sources[index], outputs=outputs, unseen=unseen)
        return results

    def _decode_inputs(
        self, sentences: list[str], sentence_indices: list[SentenceIndex], masked: dict[int, MaskedSentence]
    ) -> list[Result]:
        config, encoder = self.config, self.encoder
        banned = list(map(normalize_line, config.ban))
        cleaned, texts, token_ids, copy_texts, errors = encoder.encode_sources(sentences, banned)
        valid_indices = [index for index, text in enumerate(texts) if not errors[index] and (text or self.processor.lm)]
        queries = [
            self.builder.build_query(token_ids[index], copy_texts[index], sentence_indices[index], sample)
            for index in valid_indices
            for sample in range(config.samples)
        ]
        lengths = np.array([len(query.source) + len(query.prefix) for query in queries], int)

        has_attention = (
            bool(masked) and self.backend.has_attention
        )  # this may use the backend's threads, so a batch cannot ask

        def search_batch(batch: np.ndarray) -> list[list[Output]]:
            batch_masked = [masked.get(valid_indices[index // config.samples]) for index in batch]
            return self._search_queries([queries[index] for index in batch], batch_masked, has_attention)

        copy_mask = np.array([len(query.copy_ids) > 0 for query in queries], bool)
        query_outputs = iter(
            run_in_batches(
                self.backend, search_batch, lengths, config.beam_size, config.batch_size, slow_mask=copy_mask
            )
        )
        outputs_by_index = {
            index: [output for _ in range(config.samples) for output in next(query_outputs)] for index in valid_indices
        }

        results = []
        for index, overlong in enumerate(encoder.profile.get_overlong_mask(token_ids.lengths).tolist()):
            if errors[index]:
                results.append(Result(cleaned[index], [], [], errors[index]))
                continue
            line_outputs = outputs_by_index.get(index, [])
            if self.processor.lm and UNK_ID in token_ids[index]:
                line_outputs = self._restore_prompt(line_outputs, texts[index], token_ids[index])
            if config.mbr and line_outputs:
                line_outputs = [line_outputs[select_mbr_candidate([output.text for output in line_outputs])]]
            source_tokens = self._get_source_tokens(token_ids[index], copy_texts[index]) if config.attention else None
            unseen = self.processor.find_unseen(texts[index])
            results.append(Result(cleaned[index], line_outputs, unseen, None, source_tokens, overlong))
        return results

    def _search_queries(
        self, queries: list[Query], masked: list[MaskedSentence | None], has_attention: bool
    ) -> list[list[Output]]:
        """Search one batch of `queries`, and return the outputs of each, best first."""
        config, target = self.config, self.processor.target
        sources = RaggedArray.from_rows([query.source for query in queries]).pad_rows(np.arange(len(queries)))
        processors = LogitProcessors(queries, self.builder, self.scored)
        finished = beam_search(self.backend.start(sources), len(queries), processors, config.beam_size)
        if self.processor.lm and not (config.greedy or config.sample):
            finished = [
                [hypothesis._replace(prompt_length=len(query.prefix)) for hypothesis in hypotheses]
                for query, hypotheses in zip(queries, finished)
            ]
        distinct = select_distinct_hypotheses(finished, self.processor, [query.copy_texts for query in queries], config)
        if any(masked):
            distinct = self._repair_hypotheses(queries, distinct, masked, has_attention)
        if not self.scored:
            return [
                [Output(text, 0.0, 0.0, [], [], hypothesis.capped) for text, hypothesis in hypotheses.items()]
                for hypotheses in distinct
            ]
        penalty = get_length_penalty(config)
        weights = (
            map(np.ndarray.tolist, self._compute_attention(queries, distinct)) if config.attention else repeat(None)
        )
        return [
            [
                hypothesis.to_output(text, target, query.copy_texts, penalty, next(weights))
                for text, hypothesis in hypotheses.items()
            ]
            for query, hypotheses in zip(queries, distinct)
        ]

    def _repair_hypotheses(
        self,
        queries: list[Query],
        distinct: list[dict[str, Hypothesis]],
        masked: list[MaskedSentence | None],
        has_attention: bool,
    ) -> list[dict[str, Hypothesis]]:
        """Return `distinct` with texts that have each surrogate of their `masked` sentences once."""
        incomplete = [
            {text: hypotheses[text] for text in hypotheses if sentence and sentence.needs_alignment(text)}
            for sentence, hypotheses in zip(masked, distinct)
        ]
        weights = self._compute_attention(queries, incomplete)  # lazy, so it runs only if an output needs it
        repaired: list[dict[str, Hypothesis]] = [{} for _ in queries]
        for index, (query, sentence) in enumerate(zip(queries, masked)):
            for text, hypothesis in distinct[index].items():
                alignment = None
                if text in incomplete[index] and has_attention:
                    is_text = ~self.processor.get_tag_mask(query.source)  # tags come last in either order
                    source_tokens = self._get_source_tokens(query.source[is_text], query.copy_texts)
                    output_tokens = self.processor.target.get_token_strings(hypothesis.tokens, query.copy_texts)
                    alignment = Alignment(next(weights)[:, is_text], source_tokens, output_tokens)
                repaired[index].setdefault(sentence.repair(text, alignment) if sentence else text, hypothesis)
        return repaired

    def _compute_attention(self, queries: list[Query], distinct: list[dict[str, Hypothesis]]) -> Iterator[np.ndarray]:
        """Yield each hypothesis's attention weights. One forced pass computes them, so the search need not."""
        pairs = [
            (query.source, np.array(hypothesis.tokens))
            for query, hypotheses in zip(queries, distinct)
            for hypothesis in hypotheses.values()
        ]
        sources, targets = (RaggedArray.from_rows(list(side)) for side in zip(*pairs))
        batch = make_batch(sources, targets, np.arange(len(pairs)))
        for (source, _), forced in zip(pairs, force_batch(self.backend, batch, attention=True)):
            yield np.asarray(forced.attention)[:, self.processor.get_reading_order(source)]

    def _get_source_tokens(self, token_ids: np.ndarray, copy_texts: Sequence[str]) -> list[str]:
        return self.processor.source.get_token_strings(
            token_ids[self.processor.get_reading_order(token_ids)], copy_texts
        )

    def _restore_prompt(self, outputs: list[Output], prompt: str, token_ids: np.ndarray) -> list[Output]:
        """Replace the decoded prompt in `outputs` by the original `prompt`, whose `token_ids` contain UNK_ID."""
        decoded_length = len(self.processor.target.decode([token_ids.tolist()])[0])
        return [dataclasses.replace(output, text=prompt + output.text[decoded_length:]) for output in outputs]


def select_mbr_candidate(candidates: Sequence[str]) -> int:
    """Return the index of the minimum Bayes risk candidate: the one with the highest mean chrF against `candidates`."""
    text_counts = Counter(candidates)
    texts = list(text_counts)
    utilities = (_compute_pairwise_chrf(texts) * list(text_counts.values())).sum(1)
    return candidates.index(texts[utilities.argmax()])


def _compute_pairwise_chrf(texts: list[str]) -> np.ndarray:
    """Return the chrF [K, K] of each of the K `texts` as the output, against each as the reference."""
    precision, recall, order_counts = np.zeros((3, len(texts), len(texts)))
    for matches in count_pairwise_matches(texts):
        totals = matches.diagonal()
        precision += matches / np.maximum(totals, 1)[:, None]
        recall += matches / np.maximum(totals, 1)[None, :]
        order_counts += np.outer(totals > 0, totals > 0)  # an order counts only if both texts have such n-grams
    precision /= np.maximum(order_counts, 1)
    recall /= np.maximum(order_counts, 1)
    return (1 + _CHRF_BETA**2) * precision * recall / np.maximum(_CHRF_BETA**2 * precision + recall, 1e-16)
