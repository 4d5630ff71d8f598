"""The optional functions of an Architecture, through a plugin."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.errors import UserError
from s2s_cli.models.recurrent.model import RecurrentModel
from s2s_cli.plugin import check_architecture
from s2s_cli.registry import BUILT_IN_ARCHITECTURES

HOOKS = """
from dataclasses import replace
from s2s_cli.plugin import UserError

class CopyCheckingGRU(BagGRU):
    def start(self, source):
        assert source.copy_ids.shape == source.tokens.shape
        return super().start(source)

def validate(config, training, context):
    if config.positions > context.data.pair_count:
        raise UserError("--positions exceeds the pair count")

ARCHITECTURE = replace(
    ARCHITECTURE,
    model=CopyCheckingGRU,
    select_defaults=lambda options, context: {"hidden": options["positions"] // 2, "steps": 2, "weight_decay": 0.5},
    validate=validate,
    uses_copying=lambda config: True,
)
"""


@pytest.fixture
def train():
    Path("plugin.py").write_text((ROOT / "docs/example-plugin/bag_gru.py").read_text() + HOOKS)
    s2s_cli.preprocess(write_pairs("pairs.tsv", [(word, word + "a") for word, _ in make_toy_pairs(60)]))

    def run_training(**options):
        path = s2s_cli.train(arch="bag-gru", user_dir="plugin.py", threads=1, **options).path
        return json.loads((path / "model.json").read_text())

    return run_training


def test_plugin_selects_defaults_and_receives_copy_ids(train):
    manifest = train()
    assert (manifest["model"]["hidden"], manifest["progress"]["step"]) == (8, 2)
    assert manifest["pass_through"] is not None


def test_user_options_override_selected_defaults(train):
    manifest = train(hidden=12, steps=3)
    assert (manifest["model"]["hidden"], manifest["progress"]["step"]) == (12, 3)
    assert manifest["training"]["weight_decay"] == 0.5


def test_plugin_validation_rejects_options(train):
    with pytest.raises(UserError, match="--positions"):
        train(positions=1000)


def make_observed_architecture(observe, **fields):
    """Return the built-in GRU, calling `observe(config, source)` at the start of each batch."""

    class ObservedModel(RecurrentModel):
        def start(self, source):
            observe(self.config, source)
            return super().start(source)

    return replace(BUILT_IN_ARCHITECTURES["gru"], model=ObservedModel, **fields)


def test_check_architecture_applies_selected_defaults():
    hidden_sizes = set()
    architecture = make_observed_architecture(
        lambda config, _: hidden_sizes.add(config.hidden), select_defaults=lambda *_: {"hidden": 10}
    )
    check_architecture(architecture)
    assert hidden_sizes == {10}
    with pytest.raises(AssertionError, match="hiden"):
        check_architecture(replace(architecture, select_defaults=lambda *_: {"hiden": 10}))


@pytest.mark.parametrize("uses_copying", [False, True])
def test_check_architecture_passes_copy_ids_only_if_used(uses_copying):
    has_copy_ids = []
    architecture = make_observed_architecture(
        lambda _, source: has_copy_ids.append(source.copy_ids is not None), uses_copying=lambda _: uses_copying
    )
    check_architecture(architecture)
    assert any(has_copy_ids) == uses_copying


def test_check_architecture_rejects_model_that_requires_copy_ids():
    architecture = make_observed_architecture(lambda _, source: source.copy_ids.shape, uses_copying=lambda _: True)
    with pytest.raises(AssertionError, match="copy_ids"):
        check_architecture(architecture)
