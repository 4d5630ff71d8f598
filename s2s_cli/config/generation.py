"""The options of the commands that use a trained model: `generate`, `score`, `compare`, `export` and `serve`."""

import re
from dataclasses import dataclass
from typing import Literal

from ..errors import UserError
from .options import check_mutually_exclusive, format_flag, option
from .training import DeviceConfig

LENGTH_PENALTY = 0.6  # makes validation outputs as long as their references
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "samples", "mbr")
DEFAULT_EXPORT_NAME = "export"
MIN_PYTHON_VERSION = "3.14"  # of an exported wheel. It has no upper bound, which would become obsolete


@dataclass(frozen=True)
class LoadConfig(DeviceConfig):
    checkpoint: Literal["best", "last"] = option(
        "best", "The weights to load: those with the best validation score, or the last ones saved.", panel="Machine"
    )
    precision: Literal["auto", "fp32", "bf16", "int8"] = option(
        "auto",
        "The numeric precision for decoding; auto selects the fastest that passed the model's quality check.",
        panel="Machine",
    )


@dataclass(frozen=True)
class SearchConfig:
    beam: int | None = option(
        None, "The number of hypotheses that beam search keeps at each step (default: 5).", 1, 1024
    )
    greedy: bool = option(False, "Select the most probable token at each step, which is faster than beam search.")
    sample: bool = option(False, "Sample each token from the model's distribution.")
    nbest: int = option(1, "The number of distinct outputs per line, best first.", 1, 1024)
    length_penalty: float | None = option(
        None,
        "The exponent of the length that divides an output's log-probability; higher favors longer outputs.",
        0,
        10,
    )
    batch_size: int | None = option(
        None, "The maximum number of lines per batch; fewer use less memory.", 1, panel="Machine"
    )
    temperature: float = option(
        1.0, "The sampling temperature; higher values give more varied outputs.", 0.001, 1000, panel="Sampling"
    )
    top_k: int = option(0, "Sample only from the k most probable tokens; 0 allows all.", 0, panel="Sampling")
    top_p: float = option(
        1.0, "Sample only from the most probable tokens, up to this cumulative probability.", 0.001, 1, panel="Sampling"
    )
    samples: int = option(1, "The number of samples per line.", 1, 1024, panel="Sampling")
    mbr: bool = option(
        False,
        "Keep only the sample with the highest chrF against the others (minimum Bayes risk decoding).",
        panel="Sampling",
    )
    seed: int = option(1, "The random seed for sampling.", 0, 2**32 - 1, panel="Sampling")
    prefix: str = option("", "Start every output with this text.", panel="Constraints")
    ban: tuple[str, ...] = option((), "Never generate this token; repeat the flag for several.", panel="Constraints")
    protect: tuple[str, ...] = option(
        (), "Copy matches of this regular expression to the output unchanged. Repeatable.", panel="Constraints"
    )
    glossary: str | None = option(
        None, "Translate the terms in this table of pairs as it specifies, inside sentences.", panel="Constraints"
    )
    min_length: int = option(1, "The minimum output length, in tokens.", 0, 4096, panel="Constraints")
    max_length: int | None = option(
        None,
        "The maximum output length, in tokens (default: based on the source length).",
        1,
        4096,
        panel="Constraints",
    )
    no_repeat_ngram: int = option(
        0, "Never repeat an n-gram of this many tokens in an output; 0 allows repeats.", 0, 4096, panel="Constraints"
    )
    attention: bool = option(False, "Include the attention weights in the JSON output.")
    min_confidence: float | None = option(
        None, "Return the input unchanged if the output's confidence is below this threshold.", 0, 1, panel="Confidence"
    )
    lexicon: str | None = option(
        None,
        "A table of pairs or a data directory in which inputs are looked up before the model is used.",
        panel="Confidence",
    )

    def __post_init__(self) -> None:
        check_mutually_exclusive(self, "beam", "greedy", "sample")
        for pattern in self.protect:
            try:
                re.compile(pattern)
            except (re.PatternError, OverflowError) as error:
                raise UserError(f"--protect {pattern!r} is not a valid regular expression: {error}.") from None
        for name in SAMPLING_OPTIONS:
            if not self.sample and getattr(self, name) != getattr(SearchConfig, name):
                raise UserError(f"{format_flag(name)} applies to sampling only. Add --sample.")
        if (self.greedy or self.sample) and (self.nbest > 1 or self.length_penalty is not None):
            raise UserError(
                "--nbest and --length-penalty apply to beam search only. For several random outputs, use "
                "--sample --samples N."
            )
        if self.nbest > self.beam_size:
            raise UserError(f"--nbest {self.nbest} exceeds the beam size ({self.beam_size}). Add --beam {self.nbest}.")
        if self.mbr and self.samples < 2:
            raise UserError("--mbr requires --samples of at least 2. Add --samples 16, for example.")
        if self.max_length is not None and self.min_length > self.max_length:
            raise UserError(f"--min-length {self.min_length} exceeds --max-length {self.max_length}.")

    @property
    def has_multiple_outputs(self) -> bool:
        return self.nbest > 1 or (self.samples > 1 and not self.mbr)

    @property
    def is_unconstrained(self) -> bool:
        """Whether a line's first output is the model's best, unaffected by sampling or constraints."""
        constraints = self.prefix, self.ban, self.min_length > 1, self.max_length, self.no_repeat_ngram
        return not (self.sample or any(constraints))

    @property
    def beam_size(self) -> int:
        return 1 if self.greedy or self.sample else self.beam or 5


@dataclass(frozen=True)
class MetricConfig:
    bleu_tokenizer: Literal["auto", "13a", "intl", "char", "none", "zh", "ko-mecab", "ja-mecab"] = option(
        "auto", "The tokenizer for BLEU; auto selects it by the script of the references.", panel="Metrics"
    )
    lowercase: bool = option(False, "Ignore case when comparing outputs with references.", panel="Metrics")
    details: bool = option(
        False, "Print the full error analysis, with the most frequent and the most confident errors.", panel="Metrics"
    )


@dataclass(frozen=True)
class SplitConfig:
    data: str | None = option(None, "The data directory to score on (default: the model's training data).")
    split: Literal["train", "valid", "test"] = option("test", "The split to score on.")


SCORING_CONFIGS = (SplitConfig, MetricConfig, SearchConfig, LoadConfig)  # the options of `score` and `compare`


@dataclass(frozen=True)
class ExportConfig:
    out: str = option(DEFAULT_EXPORT_NAME, "The output directory.")
    name: str | None = option(
        None,
        "The wheel's name, s2s_NAME, with a hash appended if NAME is 'export' or invalid (default: that of --out).",
    )
    precision: Literal["auto", "fp32", "int8"] = option(
        "auto", "The numeric precision of the weights; auto selects int8 if it is faster and equally accurate."
    )
    data: str | None = option(None, "The data directory on which int8 is checked (default: the model's training data).")
    glossary: str | None = option(None, "Pack this table of terms, which the export then applies by default.")
    overwrite: bool = option(False, "Replace an existing export in the output directory.")
    user_dir: str | None = option(None, "A Python file or directory that defines plugin architectures.")


@dataclass(frozen=True)
class AddressConfig:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 accepts remote connections, and :: adds IPv6.")
    port: int = option(8000, "The port to listen on; 0 selects a free port.", 0, 65535)
    allow_host: tuple[str, ...] = option((), "Accept requests for this hostname; repeat the flag for several.")

    def __post_init__(self) -> None:
        if not self.host.strip():  # from an unset shell variable, for example. It would bind to every interface
            raise UserError("--host is empty. Use an address such as 127.0.0.1.")


@dataclass(frozen=True)
class ServerLimits:
    max_body: int = option(1_000_000, "The maximum size of a request body, in bytes.", 1, panel="Limits")
    max_lines: int = option(2000, "The maximum number of lines in a request.", 1, panel="Limits")
    max_characters: int = option(10_000, "The maximum number of characters in a line or prefix.", 1, panel="Limits")
    max_beam: int = option(64, "The maximum beam size of a request.", 1, panel="Limits")
    max_samples: int = option(64, "The maximum number of samples per line.", 1, panel="Limits")
    max_work: int = option(
        2_000_000,
        "The maximum number of input tokens, output tokens and attention weights in a request.",
        1,
        panel="Limits",
    )
    max_queue: int = option(512, "The maximum number of concurrent requests.", 1, panel="Limits")
