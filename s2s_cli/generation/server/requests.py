"""Parse the body of POST /generate into lines and a search configuration, and enforce the server's limits."""

import codecs
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from ...config.generation import SAMPLING_OPTIONS, SearchConfig, ServerLimits
from ...config.options import convert_options, format_flag, get_options
from ...errors import UserError, format_suggestion

_BODY_HINT = 'Send a JSON object such as {"lines": ["first text", "second text"]}.'
_MAX_BANNED_TOKENS = 100  # each banned token requires a scan of the vocabulary
# Any other string option may be a file path, which a client must not control.
_REQUEST_OPTIONS = [
    name for name, option in get_options(SearchConfig).items() if option.kind is not str or name in ("prefix", "ban")
]
_OPTIONS_BY_STRATEGY = {
    "beam": ("beam", "nbest", "length_penalty"),
    "greedy": ("greedy",),
    "sample": ("sample", *SAMPLING_OPTIONS),
}


class HttpError(UserError):
    """An error that is sent to the client with `status_code`. Any other UserError is sent with 400."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


def check_limit(
    limits: ServerLimits, name: str, value: int, description: str, hint: str, status_code: int = 413
) -> None:
    """Raise HttpError if `value` exceeds the field `name` of `limits`. `description` has a {} for the value."""
    if value > (limit := getattr(limits, name)):
        message = (
            f"{description.format(f'{value:,}')}, which exceeds the server's {format_flag(name)} {limit:,}. {hint}"
        )
        raise HttpError(status_code, message)


def replace_flags_with_json_keys(message: str) -> str:
    """Replace each search flag in `message`, such as --top-k, with its request key, such as "top_k"."""
    keys_by_flag = {format_flag(name): f'"{name}"' for name in get_options(SearchConfig)}
    return re.sub(r"--[a-z-]+", lambda match: keys_by_flag.get(match[0], match[0]), message)


class RequestParser:
    def __init__(self, default_options: Mapping[str, Any], limits: ServerLimits) -> None:
        """`default_options` are the search options of the command line. They must be within `limits` too."""
        self.default_options, self.limits = convert_options(default_options, SearchConfig), limits
        self.default_config = self._build_config({})

    def parse_body(self, body: bytes) -> tuple[list[str], SearchConfig]:
        """Return the lines and the search configuration of the JSON in `body`, or raise UserError."""
        try:
            payload = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
        except UnicodeDecodeError:
            raise UserError("The request body is not valid UTF-8. Encode it as UTF-8.") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"The request body is not valid JSON ({error}). {_BODY_HINT}") from None
        if not isinstance(payload, dict) or not isinstance(payload.get("lines"), list):
            raise UserError(f'The request body has no "lines" array. {_BODY_HINT}')
        lines = payload.pop("lines")
        self._validate_lines(lines)
        return lines, self._build_config(payload) if payload else self.default_config

    def _validate_lines(self, lines: list[Any]) -> None:
        limits = self.limits
        check_limit(limits, "max_lines", len(lines), "The request has {} lines", "Split it into several requests.")
        for line_number, line in enumerate(lines, 1):
            if not isinstance(line, str):
                raise UserError(f'Line {line_number} of "lines" is not a string. {_BODY_HINT}')
            description = f"Line {line_number} has {{}} characters"
            check_limit(limits, "max_characters", len(line), description, "Split it into shorter lines.")

    def _build_config(self, request_options: dict[str, Any]) -> SearchConfig:
        """Validate `request_options`, and merge them into the server's defaults."""
        options = _convert_options(request_options)
        config, limits = SearchConfig(**self._select_defaults(options) | options), self.limits
        check_limit(limits, "max_beam", config.beam_size, "--beam is {}", "Reduce it.", status_code=400)
        check_limit(limits, "max_samples", config.samples, "--samples is {}", "Reduce it.", status_code=400)
        character_count = len(config.prefix) + sum(map(len, config.ban))
        check_limit(limits, "max_characters", character_count, "--prefix and --ban have {} characters", "Shorten them.")
        return config

    def _select_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the default options, except those of a search strategy that `options` disables or replaces."""
        requested_strategies = [strategy for strategy in _OPTIONS_BY_STRATEGY if options.get(strategy)]
        excluded_names: set[str] = set()
        for strategy, names in _OPTIONS_BY_STRATEGY.items():
            if options.get(strategy) is False or (requested_strategies and strategy not in requested_strategies):
                excluded_names.update(names)
        return {name: value for name, value in self.default_options.items() if name not in excluded_names}


def _convert_options(request_options: dict[str, Any]) -> dict[str, Any]:
    """Convert `request_options` to the field types of SearchConfig, rejecting those that a client may not set."""
    for name in request_options:
        if name in get_options(SearchConfig) and name not in _REQUEST_OPTIONS:
            raise UserError(f"A request cannot set {format_flag(name)}. Set it when starting the server.")
        if name not in _REQUEST_OPTIONS:
            raise UserError(f"Unknown option {name[:50]!r}.{format_suggestion(name[:50], _REQUEST_OPTIONS)}")
    if isinstance(banned_tokens := request_options.get("ban"), list) and len(banned_tokens) > _MAX_BANNED_TOKENS:
        raise UserError(f"--ban has {len(banned_tokens):,} tokens, which exceeds the maximum of {_MAX_BANNED_TOKENS}.")
    # JSON has a single number type, and some libraries serialize 5 as 5.0.
    integer_options = {
        name: int(value) for name, value in request_options.items() if isinstance(value, float) and value.is_integer()
    }
    return convert_options(request_options | integer_options, SearchConfig)
