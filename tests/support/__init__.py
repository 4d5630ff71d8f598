"""Constants and functions that several test files use."""

import io
import os
import random
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest

IS_WINDOWS = sys.platform == "win32"
ROOT = Path(__file__).resolve().parents[2]
TINY_OPTIONS = {
    "hidden": 32,
    "embedding": 32,
    "batch_tokens": 200,
    "lr": 0.02,
    "dropout": 0,
    "embedding_dropout": 0,
    "validations": 2,
    "device": "cpu",
    "precision": "fp32",
}
COMMAND = [sys.executable, "-m", "s2s_cli"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


def skip_on_windows(feature):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {feature}")


requires_symlinks = skip_on_windows("symbolic links for ordinary users")


def make_toy_pairs(count, letters="abcdef", seed=0):
    rng, words = random.Random(seed), {}
    while len(words) < count:
        words["".join(rng.choices(letters, k=rng.randint(2, 5)))] = None
    return [(word, " ".join(word.upper())) for word in words]


def write_pairs(path, pairs):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), "utf-8")
    return path


def make_workbook(*sheets):
    def format_cell(value):
        return f"<c><v>{value}</v></c>" if value.isdigit() else f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'

    file, numbers = io.BytesIO(), range(1, len(sheets) + 1)
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    with zipfile.ZipFile(file, "w") as archive:
        link = f'<Relationship Id="r" Type="{namespace}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{link}</Relationships>")
        sheet_elements = "".join(f'<sheet name="S{n}" sheetId="{n}" r:id="r{n}"/>' for n in numbers)
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{namespace}"><sheets>{sheet_elements}</sheets></workbook>'
        )
        links = "".join(
            f'<Relationship Id="r{n}" Type="{namespace}/worksheet" Target="worksheets/{n}.xml"/>' for n in numbers
        )
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for n, rows in zip(numbers, sheets):
            body = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(f"xl/worksheets/{n}.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>")
    return file.getvalue()


def format_flags(options):
    return [argument for name, value in options.items() for argument in (f"--{name.replace('_', '-')}", str(value))]


def start_process(*arguments, command=COMMAND, **settings):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": ENVIRONMENT}
    return subprocess.Popen([*command, *map(str, arguments)], **pipes | settings)


def finish_process(process, stdin=b""):
    out, err = process.communicate(stdin, timeout=180)
    return process.returncode, (out or b"").decode(), err.decode()


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read().decode()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*") if path.is_file()}


INFLECTION_SUFFIXES = {"N;SG": "", "N;PL": "en", "N;SG;GEN": "s", "N;PL;GEN": "ens", "N;SG;DAT": "m", "N;SG;ACC": "k"}


def make_words(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("bdfglprtaiou", k=rng.randint(3, 7))) for _ in range(count)]


def make_sentence_pairs(count):
    rng, animals = random.Random(0), {"cats": "chats", "dogs": "chiens", "birds": "oiseaux", "horses": "chevaux"}
    for name in make_words(count):
        name, number, animal = name.title(), rng.randint(10, 9999), rng.choice(list(animals))
        yield rng.choice([
            (f"They say that {name} has {number} {animal}.", f"Il y a {number} {animals[animal]} chez {name}."),
            (f"We saw the {animal} in London with {name}.", f"Avec {name}, on a vu les {animals[animal]} à Londres."),
        ])  # fmt: skip


def assert_results_close(actual, expected):
    assert [[output.text for output in result.outputs] for result in actual] == [
        [output.text for output in result.outputs] for result in expected
    ]
    for result, expected_result in zip(actual, expected):
        for output, expected_output in zip(result.outputs, expected_result.outputs):
            assert output.token_log_probs == pytest.approx(expected_output.token_log_probs, abs=2e-3)
            assert np.allclose(output.attention or 0, expected_output.attention or 0, atol=1e-4)


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)
