"""Decode with a model's ONNX graphs, without torch. This is the only module that imports onnxruntime.

docs/deploy.md describes the graphs' inputs and outputs.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..data.manifests import COPYING_STEP_GRAPH, START_GRAPH, STEP_GRAPH, Graphs
from ..data.processor import SourceArrays, TextProcessor
from ..data.tokenizers import PAD
from ..errors import S2SError, UserError, is_out_of_memory
from ..system import get_available_core_count
from .backend import MIN_LOG_PROB, Backend, DecoderState, ForcedScores

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # otherwise the import writes a device id to the user's cache

import onnxruntime

# ONNX describes an external tensor under this key, so a graph without this string references no file.
EXTERNAL_DATA_KEY = "location"
_MAX_THREADS = 8  # more threads only contend for the GIL


class OnnxSession:
    """An untrusted ONNX graph. It runs on the calling thread and starts no threads, so it is thread- and fork-safe."""

    def __init__(self, name: str, graph: bytes) -> None:
        if EXTERNAL_DATA_KEY.encode() in graph:
            raise UserError(f"{name} was not loaded: it references external files, which s2s graphs never do.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_mem_pattern = False  # it would cache a plan for every input shape
        options.log_severity_level = 4  # errors are raised, so logging them is redundant
        options.add_session_config_entry("session.load_model_format", "ONNX")
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:  # onnxruntime's errors have no common base class
            raise UserError(f"onnxruntime cannot load {name}: {error}. Export the model again.") from None
        self.name = name
        self.input_names: list[str] = [value.name for value in self._session.get_inputs()]
        self.output_names: list[str] = [value.name for value in self._session.get_outputs()]

    def run(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the graph on `arrays`, ignoring those that are not among its inputs."""
        try:
            outputs = self._session.run(self.output_names, {name: arrays[name] for name in self.input_names})
            return dict(zip(self.output_names, outputs))
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError from None
            raise S2SError(f"onnxruntime cannot run {self.name}: {error}") from None


class OnnxBackend(Backend):
    on_gpu = False

    def __init__(self, graphs: Graphs, processor: TextProcessor, thread_count: int | None = None) -> None:
        self.graphs, self.processor = graphs, processor
        self.precision, self.thread_count = (
            graphs.precision,
            min(thread_count or get_available_core_count(), _MAX_THREADS),
        )
        self.hidden_size, self.vocabulary_size, self.can_copy = (
            graphs.feature_size,
            len(processor.target),
            processor.can_copy,
        )
        self._sessions: dict[str, OnnxSession] = {}
        self._get_session(START_GRAPH)
        self._has_attention = "attention" in self._get_step_session(copying=False).output_names

    @property
    def has_attention(self) -> bool:
        return self._has_attention

    def _get_session(self, name: str) -> OnnxSession:
        """Return the session for graph `name`. It is created lazily, since most inputs need only one step graph."""
        if name not in self._sessions:
            self._sessions[name] = OnnxSession(self.graphs.get_file_name(name), self.graphs.files[name])
        return self._sessions[name]

    def _get_step_session(self, copying: bool) -> OnnxSession:
        return self._get_session(COPYING_STEP_GRAPH if copying or STEP_GRAPH not in self.graphs.files else STEP_GRAPH)

    def start(self, sources: np.ndarray) -> DecoderState:
        source = SourceArrays.from_ids(sources, self.processor)
        arrays = self._get_session(START_GRAPH).run(make_start_inputs(source))
        return _OnnxState(self._get_step_session(copying=source.copy_ids is not None), arrays, len(sources))

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        items = list(items)
        if min(len(items), self.thread_count) <= 1:
            return list(map(function, items))
        with ThreadPoolExecutor(self.thread_count, "s2s") as pool:
            return list(pool.map(function, items))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}


def make_start_inputs(source: SourceArrays) -> dict[str, np.ndarray]:
    """Return every input that a start graph may have. Only the length of "slots" is used."""
    return {
        "tokens": source.tokens,
        "are_tags": np.zeros(source.tokens.shape, bool) if source.tag_mask is None else source.tag_mask,
        "copy_ids": np.full_like(source.tokens, PAD) if source.copy_ids is None else source.copy_ids,
        "slots": np.zeros(source.extended_id_count, np.int64),
    } | ({} if source.factors is None else {"factors": source.factors})


class _OnnxState(DecoderState):
    def __init__(self, step_session: OnnxSession, start_outputs: dict[str, np.ndarray], line_count: int) -> None:
        self.step_session, self.line_count = step_session, line_count
        self.arrays = {name: start_outputs[name] for name in step_session.input_names if name in start_outputs}
        self.memory_names = [name for name in self.arrays if name.startswith("memory.")]
        self.state_names = [(name, f"next_{name}") for name in self.arrays if name.startswith("state.")]
        self.parents: np.ndarray | None = None  # the graph reorders the State itself, at the next step

    def log_probs(self, tokens: np.ndarray, active: np.ndarray, normalize: bool) -> np.ndarray:
        return self._advance(tokens, active, normalize)["log_probs"]

    def _advance(self, tokens: np.ndarray, active: np.ndarray, normalize: bool = True) -> dict[str, np.ndarray]:
        arrays, parents = self.arrays, np.arange(len(tokens)) if self.parents is None else self.parents
        arrays["tokens"], arrays["parents"] = tokens.reshape(self.line_count, -1), parents.reshape(self.line_count, -1)
        arrays["active"], arrays["normalise"] = active, np.array(normalize)  # the stored input name
        outputs = self.step_session.run(arrays)
        for name, next_name in self.state_names:
            arrays[name] = outputs[next_name]
        self.parents = None
        return outputs

    def select(self, rows: np.ndarray, lines: np.ndarray | None) -> None:
        self.parents = rows if self.parents is None else self.parents[rows]
        if lines is not None:
            self.line_count = len(lines)
            for name in self.memory_names:
                self.arrays[name] = self.arrays[name].take(lines, 0)

    def get_logits(self) -> list[np.ndarray]:
        return [self.arrays[name] for name in self.memory_names if name.endswith("logits")]

    def force(self, inputs: np.ndarray, targets: np.ndarray, attention: bool = False) -> ForcedScores:
        log_probs, is_best = np.zeros(targets.shape, np.float32), np.zeros(targets.shape, bool)
        weights = []
        for step, (tokens, step_targets) in enumerate(zip(inputs.T, targets.T)):
            active = np.flatnonzero(step_targets != PAD)
            outputs = self._advance(tokens, active)
            target_log_probs = outputs["log_probs"][np.arange(len(active)), step_targets[active]]
            log_probs[active, step] = np.maximum(target_log_probs, MIN_LOG_PROB)
            is_best[active, step] = target_log_probs == outputs["log_probs"].max(1)
            if attention and "attention" in outputs:
                weights.append(outputs["attention"])
        return ForcedScores(log_probs, is_best, np.stack(weights, 1) if weights else None)
