"""Writes the command reference and the API's keyword types, from the options' own declarations."""

import json

import typer.main
from support import ROOT

from s2s_cli.cli.main import COMMANDS, build_app
from s2s_cli.cli.parser import usage_of
from s2s_cli.config.generation import SCORING_CONFIGS, ExportConfig, LoadConfig, SearchConfig
from s2s_cli.config.options import Seconds, get_options
from s2s_cli.config.preprocessing import PreprocessConfig
from s2s_cli.registry import BUILT_IN_CONFIGS, TRAINING_CONFIGS

INTRODUCTION = """# Commands

Results go to stdout, and everything else to stderr. The exit code is 2 for a mistake in the input or the options,
and 1 for another failure. An option with no default shown is off, set by the architecture, or
[picked from the data](training.md#what-is-picked-for-you). `s2s --install-completion` sets up the shell.

This page is generated from the code.
"""
KEYWORDS = '''"""The API's keywords, for type checkers and editors. tests/regenerate.py writes this from config/."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

Text = str | int | Path
'''
CLASSES = {
    "PreprocessOptions(TypedDict, total=False)": [PreprocessConfig],
    "TrainOptions(TypedDict, total=False)": [*TRAINING_CONFIGS, *BUILT_IN_CONFIGS],
    "ExportOptions(TypedDict, total=False)": [ExportConfig],
    "LoadOptions(TypedDict, total=False)": [LoadConfig],
    "SearchOptions(TypedDict, total=False)": [SearchConfig],
    "ScoreOptions(LoadOptions, SearchOptions, total=False)": [
        config for config in SCORING_CONFIGS if config not in (LoadConfig, SearchConfig)
    ],
}


def reference():
    lines = [INTRODUCTION]
    for name, command in typer.main.get_command(build_app(list(COMMANDS), [])).commands.items():
        summary, example = command.help.split("\n\nExample: ")
        lines += [f"## s2s {name}\n\n{summary}\n\n```console\n$ {example}\n```\n", "| Option | Meaning |\n|---|---|"]
        lines += [f"| `{usage_of(each)}` | {each.help} |" for each in command.params if not each.hidden]
        lines.append("")
    return "\n".join(lines)


def _annotation(option):
    if option.choices:
        kind = f"Literal{json.dumps(option.choices)}"
    else:
        kind = {str: "Text", Seconds: "float | str"}.get(option.kind, option.kind.__name__)
    return f"Sequence[{kind}] | {kind}" if option.repeated else kind + " | None" * option.optional


def keywords():
    classes = [KEYWORDS]
    for heading, configs in CLASSES.items():
        options = {name: option for each in configs for name, option in get_options(each).items()}
        classes.append(f"class {heading}:\n" + "".join(f"    {n}: {_annotation(o)}\n" for n, o in options.items()))
    return "\n\n".join(classes)


GENERATED = {ROOT / "docs/commands.md": reference, ROOT / "s2s_cli/config/keywords.py": keywords}

if __name__ == "__main__":
    for path, content in GENERATED.items():
        path.write_text(content(), "utf-8")
