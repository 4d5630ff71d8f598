"""Small sequence-to-sequence models, trained in minutes. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Data, Trained, compare, export, load, preprocess, score, train
    from .errors import S2SError, UserError
    from .generation.generator import Generator
    from .generation.results import Output, Result
    from .progress import Listener
    from .scoring.comparison import Comparison
    from .scoring.metrics import Scores

__version__ = "0.3.0"
__all__ = [
    "Comparison", "Data", "Generator", "Listener", "Output", "Result", "S2SError", "Scores", "Trained", "UserError",
    "compare", "export", "load", "preprocess", "score", "train",
]  # fmt: skip
# The modules that define those names, fastest to import first.
_MODULES = (
    "errors",
    "api",
    "generation.results",
    "progress",
    "scoring.metrics",
    "generation.generator",
    "scoring.comparison",
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (importlib.import_module(f".{module}", __name__) for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
