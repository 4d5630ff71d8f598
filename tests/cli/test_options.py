"""Repeated options, durations, and the annotations of a plugin's options."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, TINY_OPTIONS, make_toy_pairs, write_pairs

from s2s_cli import UserError, registry
from s2s_cli.config.options import convert_options, get_options
from s2s_cli.config.training import Budget
from s2s_cli.training.parallel import shard_worker

PLUGIN = (
    (ROOT / "docs/example-plugin/bag_gru.py")
    .read_text()
    .replace(
        "@dataclass(frozen=True)\nclass BagConfig:\n",
        """from typing import TYPE_CHECKING, Optional

if TYPE_CHECKING:
    from pathlib import Path
    from typing import Literal

    from absent_package import Rate
    from torch.types import Device

type Size = int
type Activation = Literal["tanh", "relu"]
type Maybe[T] = T | None


@dataclass(frozen=True)
class BagConfig:
    none_first: None | int = option(None, "A size.")
    wrapped: Optional[int] = option(None, "A size.")
    aliased: Maybe[Size] = option(None, "A size.")
    activation: Activation | None = option(None, "A name.")
    vectors: Path | None = option(None, "A file.")
    rate: Rate = option(0.5, "A rate.")
    gated: bool = option(False, "A switch.")
""",
    )
    .replace(
        "vocabulary: Vocabulary) -> None:\n        super().__init__()\n",
        """vocabulary: Vocabulary, device: Device = None) -> None:
        super().__init__()

        def get_size(device: Device = None) -> Size:
            return config.aliased

        self.get_size = get_size
""",
    )
)
PLUGIN_FLAGS = "--user-dir plugin.py --arch bag-gru"


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("generate -i a --input=b", "--input"),
        ("score --hyp a --hyp b", "--hyp"),
        ("compare m --out a --out b", "--out"),
        ("serve --port 1 --port 2", "--port"),
        ("show --split train --split test", "--split"),
        ("archs --user-dir a --user-dir b", "--user-dir"),
        ("train -a gru --arch lstm", "--arch"),
        ("train --shortcut --no-shortcut", "--no-shortcut"),
        (f"train {PLUGIN_FLAGS} --positions 1 --positions=2", "--positions"),
        (f"run dates {PLUGIN_FLAGS} --gated --no-gated", "--no-gated"),
        ("run dates -s 1 --source 2", "--source"),
    ],
)
def test_repeated_option_is_rejected(s2s, command, flag):
    Path("plugin.py").write_text(PLUGIN)
    error = s2s(*command.split(), code=2).err
    assert flag in error
    values = re.findall(r"[ =](\w+)(?= -|$)", command)[-2:]
    assert flag.replace("no-", "") in error if "no-" in flag else all(repr(value) in error for value in values)


def test_run_uses_each_also_value_and_plugin_flags_before_the_recipe(s2s):
    Path("plugin.py").write_text(PLUGIN)
    write_pairs("p.tsv", make_toy_pairs(99))
    write_pairs("a.tsv", make_toy_pairs(20, "ghi"))
    write_pairs("b.tsv", make_toy_pairs(20, "jkl"))
    options = {
        "input": "p.tsv",
        "arch": "bag-gru",
        "user-dir": "plugin.py",
        "steps": 1,
        "hidden": TINY_OPTIONS["hidden"],
    }
    Path("r.yaml").write_text(json.dumps({"options": options}))
    s2s("run", "--vectors", "a.tsv", "--gated", "r.yaml", "--also", "a.tsv", "--also=b.tsv", "--none-first", 3)
    training_text = s2s("show", "checkpoints/r/data-bin-1", "--split", "train").out
    assert "g" in training_text and "j" in training_text
    model = json.loads(Path("checkpoints/r/model/model.json").read_text())["model"]
    assert (model["vectors"], model["gated"], model["none_first"]) == ("a.tsv", True, 3)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1h30m", 5400), ("1.5H", 5400), ("1 min 30 sec", 90)])
def test_duration_is_parsed(text, seconds):
    assert convert_options({"time_limit": text}, Budget) == {"time_limit": seconds}


@pytest.mark.parametrize(
    "text", ["1h30", "1m30", "1:30", "30 30", "1.5.2m", "1m1m", "30s1h", "1,5h", "", "m", "9" * 400]
)
def test_ambiguous_duration_is_rejected(text):
    with pytest.raises(UserError, match="--time-limit"):
        convert_options({"time_limit": text}, Budget)


@pytest.mark.parametrize("header", ["", "from __future__ import annotations\n"])
def test_plugin_annotations_are_resolved(header):
    Path("plugin.py").write_text(header + PLUGIN)
    options = get_options(registry.find_architecture("bag-gru", "plugin.py").config)
    for name in ("none_first", "wrapped", "aliased"):
        assert (options[name].convert("3"), options[name].convert(None)) == (3, None)
    assert options["activation"].choices == ("tanh", "relu") and options["rate"].convert("0.25") == 0.25


def test_plugin_is_sent_to_a_spawned_process():
    Path("plugin.py").write_text(PLUGIN)
    architecture = registry.find_architecture("bag-gru", "plugin.py")
    model = architecture.model(architecture.config(hidden=4, aliased=7), SimpleNamespace(source=9, target=9))
    process = shard_worker.spawn_worker(shard_worker.serialize_tasks([model.get_size, model.extra_repr]), 1)
    try:
        process._startup_thread.join()
        assert process.startup_error is None
        process.channel.send((0, [()]))
        assert process.channel.receive() == [7]
    finally:
        process.close()
