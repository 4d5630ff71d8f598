"""s2s preprocess"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from .. import api
from ..config.preprocessing import PreprocessConfig
from ..errors import UserError
from ..formats.table import AmbiguousFormatError, ParseCandidate, format_flags
from .parser import with_options
from .program import S2S
from .summaries import describe_data, suggest_training
from .terminal import Terminal, write_wrapped

EXAMPLE = "s2s preprocess pairs.xlsx -s Korean -t English"
COMMON_FLAGS = "--source", "--target", "--valid", "--test", "--out", "--overwrite"


@with_options(PreprocessConfig)
def run_command(
    train: Annotated[
        str,
        Argument(
            help="Your pairs: a table; the common prefix of two line-aligned files, "
            "such as train for train.de and train.en; or a directory of train, valid and test files. Default: data."
        ),
    ] = "data",
    train_target: Annotated[
        str | None, Argument(help="The file of targets, if TRAIN is a file of sources with one on each line.")
    ] = None,
    *,
    options: dict[str, Any],
) -> None:
    def format_retry_command(candidate: ParseCandidate) -> str:
        """Return the user's command, with the files and options that select `candidate`."""
        files = [Path(file).as_posix() for file in candidate.files or (train, train_target) if file]
        return S2S.format_command("preprocess", *files, *format_flags(options | candidate.options))

    try:
        with Terminal() as terminal:
            data = api.preprocess(train, train_target, listener=terminal, **options)
    except AmbiguousFormatError as error:
        raise UserError(error.format_message(format_retry_command)) from None
    write_wrapped(describe_data(data))
    suggest_training(data.path)
