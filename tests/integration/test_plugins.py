"""Third-party architectures, using the plugin from the manual."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, make_toy_pairs, write_pairs

from s2s_cli import registry
from s2s_cli.plugin import check_architecture

EXAMPLE = ROOT / "docs/example-plugin"
SOURCE = (EXAMPLE / "bag_gru.py").read_text()


def test_installed_plugin_works_in_every_command(s2s, toy_data, monkeypatch):
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", *install, shutil.copytree(EXAMPLE, Path("plugin").resolve())], check=True
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend("site")
        assert "--positions" in s2s("archs").out
        s2s("train", "--arch", "bag-gru", "--positions", 6, toy_data, "--hidden", 64, "--steps", 250)
        assert json.loads(Path("checkpoints/bag-gru/model.json").read_text())["model"]["positions"] == 6
        for search in ([], ["--greedy"], ["--sample", "--top-p", 0.3]):
            assert s2s("generate", *search, stdin="abc\nfe\n").lines == ["A B C", "F E"]
        assert json.loads(s2s("score", "--json").out)["exact_match"] > 80
    assert "s2s-bag-gru" in s2s("generate", code=2).err


def test_local_plugin_requires_user_dir(s2s, toy_data):
    plugin = ["--user-dir", EXAMPLE / "bag_gru.py"]
    s2s("train", toy_data, "--arch", "bag-gru", "--steps", 2, *plugin)
    assert len(s2s("generate", *plugin, stdin="abc\n").lines) == 1
    stderr = s2s("generate", code=2).err
    assert "--user-dir" in stderr and "bag_gru.py" in stderr


def test_broken_and_duplicate_plugins_do_not_affect_others(s2s, toy_data):
    Path("broken.py").write_text("import missing_module")
    Path("good.py").write_text(SOURCE)
    Path("duplicate.py").write_text(SOURCE.replace('"bag-gru"', '"gru"'))
    result = s2s("archs", "--user-dir", ".")
    assert "bag-gru" in result.out and "broken.py" in result.err and "duplicate.py" in result.err
    s2s("train", toy_data, "--arch", "bag-gru", "--steps", 1, "--user-dir", ".")
    assert "duplicate.py" in s2s("train", toy_data, "--arch", "gru", "--user-dir", "duplicate.py", code=2).err


def test_edited_plugin_is_named_in_error(s2s, toy_data):
    Path("custom.py").write_text(SOURCE)
    train = ["train", toy_data, "--arch", "bag-gru", "--user-dir", "custom.py", "--steps"]
    s2s(*train, 1)
    Path("custom.py").write_text(SOURCE.replace("self.rnn", "self.gru"))
    for command in (["generate", "--user-dir", "custom.py"], [*train, 2]):
        assert "custom.py" in s2s(*command, code=2).err


def test_recipe_compares_built_in_with_multi_file_plugin(s2s, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_pairs("plugin/p.tsv", make_toy_pairs(99))
    Path("plugin/bag_sizes.py").write_text("POSITIONS = 9")
    Path("plugin/script.py").write_text("raise SystemExit(3)")
    Path("plugin/bag.py").write_text(SOURCE.replace("option(16,", 'option(__import__("bag_sizes").POSITIONS,'))
    variants = [{"name": "base"}, {"name": "custom", "arch": "bag-gru", "user-dir": "plugin"}]
    options = {"input": "plugin/p.tsv", "steps": 1, "hidden": 16}
    Path("r.yaml").write_text(json.dumps({"options": options, "variants": variants}))
    assert "bag-gru" in s2s("run", "r.yaml").out


def test_check_architecture_rejects_invalid_preset():
    misspelled = dataclasses.replace(registry.BUILT_IN_ARCHITECTURES["gru"], preset={"hiden": 8})
    with pytest.raises(AssertionError, match=r"--hiden.*--hidden"):
        check_architecture(misspelled)


@pytest.mark.parametrize(
    ("original", "replacement", "rule"),
    [
        ("", "", None),
        (".masked_fill(source.padding[..., None], 0)", "", "padding"),
        ("size = config.hidden", "size, self.unused = config.hidden, nn.Linear(1, 1)", "gradient"),
        ('{"h": last[0]}', "state", "T calls on one"),
        ('per_hypothesis(memory["bag"], len(tokens))', 'memory["bag"]', "beams share"),
    ],
)
def test_check_architecture_detects_violation(original, replacement, rule):
    Path("plugin.py").write_text(SOURCE.replace(original, replacement))
    architecture = registry.find_architecture("bag-gru", "plugin.py")
    if rule is None:
        assert check_architecture(architecture) is None
    else:
        with pytest.raises(AssertionError, match=rule):
            check_architecture(architecture)


SOURCE_WITH_OPTIONS = SOURCE.replace("import torch\n", "import torch\nfrom typing import Literal\n").replace(
    'option(AUTO, "Width; picked from the data by default.", 1)',
    """option(500, "Width.", 1)
    activation: Literal["tanh", "ReLU"] = option("tanh", "The nonlinearity.")
    projection: int = option(1, "A number, unlike the built-in flag.")
    max_length: int = option(1, "A name that preprocess has too.")""",
)


def test_plugin_options_become_flags(s2s, toy_data):
    Path("custom.py").write_text(SOURCE_WITH_OPTIONS)
    plugin = ["--user-dir", "custom.py", "--arch", "bag-gru"]
    usage = s2s("train", *plugin, "--help").out
    assert "--activation" in usage and "nonlinearity" in usage and "--peek" not in usage
    s2s("train", "--projection", 8, toy_data, *plugin, "--activation", "relu", "--steps", 1, "--out", "m")
    manifest = json.loads(Path("m/model.json").read_text())
    assert (manifest["model"]["activation"], manifest["model"]["projection"]) == ("ReLU", 8)
    assert manifest["training"]["lr"] == 0.01
    s2s("train", toy_data, "--user-dir", "custom.py", "--out", "m", "--projection", 8, "--steps", 2)

    Path("custom.py").write_text(SOURCE_WITH_OPTIONS.replace(', preset={"lr": 0.01}', ""))
    s2s("train", toy_data, *plugin, "--steps", 1)
    assert json.loads(Path("checkpoints/bag-gru/model.json").read_text())["training"]["lr"] == 2.5 / 500


def test_recipe_routes_plugin_options_to_plugin(s2s):
    Path("custom.py").write_text(SOURCE_WITH_OPTIONS)
    options = {"input": "p.tsv", "arch": "bag-gru", "user-dir": "custom.py", "steps": 1, "hidden": 8, "max-length": 2}
    write_pairs("p.tsv", make_toy_pairs(99))
    Path("r.yaml").write_text(json.dumps({"options": options}))
    s2s("run", "r.yaml", "--projection", 8)
    model = json.loads(Path("checkpoints/r/model/model.json").read_text())["model"]
    assert (model["max_length"], model["projection"]) == (2, 8)
    splits = ("train", "valid", "test")
    assert sum(len(Path(f"checkpoints/r/data-bin-1/{split}.src").read_text().splitlines()) for split in splits) == 99


def test_plugin_overrides_loss_and_log_probs(s2s, toy_data):
    methods = """
    def log_probs(self, features, memory, lines, normalise=True):
        return (self.head(features) + memory["bag"][lines, : self.head.outputs]).log_softmax(-1)

    def loss(self, features, memory, lines, targets):
        log_probs = self.log_probs(features, memory, lines)
        loss = nn.functional.nll_loss(log_probs, targets.tokens, reduction="sum")
        return loss, torch.stack([loss.detach(), (log_probs.argmax(1) == targets.tokens).sum()])


ARCHITECTURE"""
    Path("custom.py").write_text(SOURCE.replace("\n\nARCHITECTURE", methods))
    check_architecture(registry.find_architecture("bag-gru", "custom.py"))
    s2s("train", toy_data, "--user-dir", "custom.py", "--arch", "bag-gru", "--hidden", 64, "--steps", 250)
    assert s2s("generate", "--user-dir", "custom.py", stdin="abc\nfe\n").lines == ["A B C", "F E"]
