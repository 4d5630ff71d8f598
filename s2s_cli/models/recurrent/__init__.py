"""The recurrent models. Read model.py first, then decoder.py, layer.py and cells.py."""

from collections.abc import Callable

from ...config.models import RecurrentConfig
from ...errors import UserError
from ..interface import EnsembleModel, Model, Vocabulary
from .model import RecurrentModel
from .monotonic import MonotonicModel
from .pointer import PointerModel


def build_recurrent_model(config: RecurrentConfig, vocabulary: Vocabulary) -> Model:
    if not vocabulary.source and (config.bidirectional or config.peek != "none" or config.attention != "none"):
        raise UserError("A language model has no encoder, so --bidirectional, --peek and --attention do not apply.")
    if not vocabulary.source and config.members > 1:
        raise UserError("--members does not apply to a language model. Train several, and pass all to `generate`.")
    model_class: Callable[[RecurrentConfig, Vocabulary], Model] = RecurrentModel
    if config.attention == "monotonic":
        model_class = MonotonicModel
    elif config.copy:
        model_class = PointerModel
    members = [model_class(config, vocabulary) for _ in range(config.members)]
    return members[0] if len(members) == 1 else EnsembleModel(members)
