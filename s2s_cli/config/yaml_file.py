"""Read a YAML file as nested strings. Each option converts its own value."""

from itertools import count
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from ..files import read_text
from .options import LocatedOptions

MAX_CHARACTERS = 256_000
MAX_DEPTH = 16
MAX_VALUES = 20_000  # counted with aliases expanded


def read_yaml(path: Path) -> LocatedOptions:
    text = read_text(path, "utf-8", MAX_CHARACTERS, hint="Save the file as UTF-8.")
    value_counter = count()

    def convert_node(node: yaml.Node, depth: int) -> Any:
        if depth > MAX_DEPTH or next(value_counter) > MAX_VALUES:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value.lower() in ("", "~", "null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item, depth + 1) for item in node.value]
        mapping = LocatedOptions()
        for key, value in node.value:
            location = f"{path}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{location}: a key must be a scalar.")
            name = key.value.lower().lstrip("-").replace("-", "_")
            if name in mapping:
                raise UserError(f"{location}: {key.value} is given twice. Remove one.")
            mapping[name], mapping.locations[name] = convert_node(value, depth + 1), location
        return mapping

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        document = None if root is None else convert_node(root, 0)
    except RecursionError:
        raise UserError(f"{path} exceeds the YAML limits of {MAX_DEPTH} levels and {MAX_VALUES:,} values.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}. Write `name: value`, indented by spaces.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML: {str(error).splitlines()[0]}.") from None
    if document is None:
        return LocatedOptions()
    if not isinstance(document, LocatedOptions):
        raise UserError(f"{path} must contain `name: value` lines.")
    return document
