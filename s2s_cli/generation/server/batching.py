"""Estimate the cost of requests, and merge the lines of queued requests into batches.

One unit of cost is one token that one hypothesis reads or writes, or one attention weight. Decoding time and response
size both grow with it. `--max-work` limits the cost of a request.
"""

import asyncio
import bisect
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import msgspec

from ...config.generation import SearchConfig
from ...data.processor import MAX_TOKENS
from ..generator import Generator
from ..inputs import InputEncoder

_MAX_BATCH_COST = 60_000  # about 200 sentences: full throughput, with a short delay for queued requests
_JSON_ENCODER = msgspec.json.Encoder(enc_hook=float)  # the hook converts NumPy scalars


def compute_costs(lines: list[str], config: SearchConfig, encoder: InputEncoder) -> list[int]:
    """Return the cost of each of `lines` under `config`, assuming that every output reaches its maximum length."""
    sentences_by_line = [encoder.split_line(line) for line in lines]
    all_sentences = [sentence for sentences in sentences_by_line for sentence in sentences]
    lengths = iter(encoder.encode_sources(all_sentences).token_ids.lengths.tolist())
    return [_compute_line_cost(islice(lengths, len(sentences)), config, encoder) for sentences in sentences_by_line]


def estimate_costs(lines: list[str], config: SearchConfig, encoder: InputEncoder) -> list[int]:
    """Return an upper bound on each result of `compute_costs`, without tokenizing `lines`."""
    return [_compute_line_cost(map(_estimate_token_count, encoder.split_line(line)), config, encoder) for line in lines]


def _estimate_token_count(text: str) -> int:
    return len(text.encode()) + 2  # an upper bound: one token per byte, the word-boundary token, and EOS


def _compute_line_cost(sentence_lengths: Iterable[int], config: SearchConfig, encoder: InputEncoder) -> int:
    input_token_count = output_token_count = 0
    prefix_length = _estimate_token_count(config.prefix) if config.prefix else 0
    for length in sentence_lengths:
        if length <= MAX_TOKENS:  # a longer sentence is not decoded
            default_max_length = (
                encoder.length_rule.get_max_length(0 if encoder.processor.lm else length) + prefix_length
            )
            input_token_count += length
            output_token_count += (config.max_length or max(config.min_length, default_max_length)) + 1  # with EOS
    attention_weight_count = input_token_count * output_token_count * config.nbest if config.attention else 0
    return 1 + config.samples * (config.beam_size * (input_token_count + output_token_count) + attention_weight_count)


class Job:
    """The decoding state of one request. Cancelling `future` discards its pending lines."""

    def __init__(self, lines: list[str], config: SearchConfig, costs: list[int]) -> None:
        self.lines, self.config, self.costs = lines, config, costs
        # Sorted by cost, so that the lines of a batch have similar lengths.
        self.pending_indices = sorted(range(len(lines)), key=costs.__getitem__)
        self.records = [b""] * len(lines)  # each line's result, as JSON
        self.future: asyncio.Future[list[bytes]] = asyncio.get_running_loop().create_future()
        self.virtual_finish_time = 0  # in units of cost


class _JobSlice(NamedTuple):
    """The lines of one job in one batch."""

    job: Job
    line_indices: list[int]  # into job.lines. They also seed sampling, so results do not depend on the batch


class Batcher:
    """Decodes jobs on one worker thread. A batch starts as soon as the previous one ends, with no delay to fill it.

    Only the event loop accesses the queue, so it needs no lock.
    """

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._queue: list[Job] = []
        self._virtual_time = 0  # the total cost of all batches so far
        self._executor = ThreadPoolExecutor(1, "s2s-serve")
        self._task: asyncio.Task[None] | None = None

    def submit_job(self, job: Job) -> asyncio.Future[list[bytes]]:
        """Enqueue `job`, and return the future of its records."""
        # Fair queueing: ordering by virtual finish time lets a short job overtake a long one without starving it.
        job.virtual_finish_time = self._virtual_time + sum(job.costs)
        bisect.insort(self._queue, job, key=lambda queued_job: queued_job.virtual_finish_time)
        if self._task is None:
            self._task = asyncio.create_task(self._process_queue())
        return job.future

    async def _process_queue(self) -> None:
        loop = asyncio.get_running_loop()
        while batch := self._build_batch():
            outcomes = await loop.run_in_executor(self._executor, self._decode_batch, batch)
            for (job, line_indices), outcome in zip(batch, outcomes):
                if job.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    job.future.set_exception(outcome)
                    continue
                for line_index, record in zip(line_indices, outcome):
                    job.records[line_index] = record
                if not job.pending_indices:
                    job.future.set_result(job.records)
        self._task = None

    def _build_batch(self) -> list[_JobSlice]:
        """Take pending lines from the first job, and from later jobs with an equal configuration."""
        self._queue = [job for job in self._queue if not job.future.done()]
        batch, batch_cost = [], 0
        for job in self._queue:
            if batch_cost >= _MAX_BATCH_COST:
                break
            if job.config == self._queue[0].config:
                line_indices = []
                while job.pending_indices and batch_cost < _MAX_BATCH_COST:
                    line_indices.append(job.pending_indices.pop())
                    batch_cost += job.costs[line_indices[-1]]
                batch.append(_JobSlice(job, line_indices))
        self._virtual_time += batch_cost
        return batch

    def _decode_batch(self, batch: list[_JobSlice]) -> list[list[bytes] | Exception]:
        """Return, for each slice of `batch`, its JSON records or the exception that it raised."""
        lines = [job.lines[index] for job, indices in batch for index in indices]
        line_indices = [index for _, indices in batch for index in indices]
        try:
            results = iter(self._generator.decode(lines, batch[0].job.config, line_indices))
            return [[_JSON_ENCODER.encode(next(results).as_record()) for _ in indices] for _, indices in batch]
        except Exception as error:
            if len(batch) == 1:
                return [error]
        # Retry each slice separately, so that only the request that caused the exception fails.
        return [outcome for job_slice in batch for outcome in self._decode_batch([job_slice])]
