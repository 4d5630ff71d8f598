"""`generate` rejects inputs that it would misread, and outputs that would destroy data."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from support import TINY_OPTIONS, make_toy_pairs, requires_symlinks, write_pairs

import s2s_cli
from s2s_cli.errors import UserError
from s2s_cli.generation.generator import Generator


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("S2S_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def tagged_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagged")
    suffixes = {"N;PL": "s", "N;SG": ""}
    rows = [(word, f"{word}{suffix}\t{tags}") for word, _ in make_toy_pairs(60) for tags, suffix in suffixes.items()]
    data = s2s_cli.preprocess(write_pairs(directory / "nouns.tsv", rows), out=directory / "data").path
    return s2s_cli.train(data, out=directory / "model", steps=30, **TINY_OPTIONS).path


def parse_commands(stderr):
    return [shlex.split(line)[1:] for line in stderr.split("\n") if line.startswith("  s2s ")]


def test_empty_sources_are_counted(s2s, toy_model):
    result = s2s("generate", toy_model, "-s", "word", stdin="id,word\n1,abc\n2,\n3, \n")
    assert "2 rows" in result.err and "line 3" in result.err
    assert s2s("generate", toy_model, stdin="abc\n\n").err == ""


@pytest.mark.parametrize("options", [[], ["-o", "out.csv"]])
def test_all_empty_sources_are_an_error(s2s, toy_model, options):
    result = s2s("generate", toy_model, "-s", "word", *options, stdin="id,word\n1,\n2,\n", code=2)
    assert result.out == "" and not Path("out.csv").exists()


def test_rows_and_lines_get_the_same_errors_and_notes(s2s, tagged_model):
    rows = [("abc", "N;PL"), ("fed", ""), ("bad", "N;DUAL"), ("bad", "N;DUAL"), ("aжb", "N;SG"), ("cab", ";")]
    body = "".join(f"{word}\t{tags}\n" for word, tags in rows)
    lines = s2s("generate", tagged_model, stdin="\n" + body, code=2)
    table = s2s("generate", tagged_model, "-s", "word", "--json", stdin="word\ttags\n" + body, code=2)
    assert [json.loads(line)["output"] for line in table.lines] == lines.lines[1:]
    assert lines.lines[2] == lines.lines[6] == ""
    assert "line 3" in lines.err and "line 7" in lines.err and "'DUAL'" in lines.err
    assert table.err.replace(" row", " line").endswith(lines.err)


@pytest.mark.parametrize(
    "content",
    [
        "id,word\n1,abc\n2,fed\n",
        "nr;wort\r\n7;abc\r\n3;fed\r\n",
        ",word\n0,abc\n1,fed\n",
        '"id","word"\n"1","abc"\n"2","fed"\n',
        "1,abc\n2,fed\n3,abc\n",
        '{"id": 1, "word": "abc"}\n{"id": 2, "word": "fed"}\n',
        '[\n {\n  "word": "abc"\n },\n {\n  "word": "fed"\n }\n]\n',
    ],
)
def test_piped_table_is_rejected_with_working_commands(s2s, toy_model, content):
    result = s2s("generate", toy_model, stdin=content, code=2)
    assert result.out == ""
    column_command, *_, plain_command = parse_commands(result.err)
    output = s2s(*column_command, stdin=content).out
    assert "A B C" in output and "F E D" in output
    assert len(s2s(*plain_command, stdin=content).lines) == content.count("\n")


@pytest.mark.parametrize("content", ["id,address\n1,12 oak st\n2,7 elm ave\n", 'address\n"12 oak, st"\n7 elm ave\n'])
def test_header_is_offered_by_name(s2s, toy_model, content):
    command = parse_commands(s2s("generate", toy_model, stdin=content, code=2).err)[0]
    assert command[-2:] == ["-s", "address"]
    assert len(s2s(*command, "--json", stdin=content).lines) == 2


def test_empty_tags_are_accepted_by_model_trained_with_them():
    rows = [
        (word, f"{word}{suffix}\t{tags}") for word, _ in make_toy_pairs(60) for tags, suffix in (("PL", "s"), ("", "a"))
    ]
    s2s_cli.preprocess(write_pairs("nouns.tsv", rows), source="1", target="2", features="3")
    assert s2s_cli.load(s2s_cli.train(steps=2, **TINY_OPTIONS).path).search(["abc\t"])[0].error is None


def test_long_piped_json_array_is_rejected(s2s, toy_model):
    assert " -s" in s2s("generate", toy_model, stdin=json.dumps([{"word": "abc"}] * 200, indent=1), code=2).err


def test_piped_header_is_rejected_for_tagged_model(s2s, tagged_model):
    assert s2s("generate", tagged_model, stdin="lemma\ttags\nabc\tN;PL\n", code=2).out == ""


@pytest.mark.parametrize("name", ["one.csv", "one.tsv"])
def test_one_column_table_is_rejected_with_working_command(s2s, toy_model, name):
    Path(name).write_text("word\nabc\nfed\n")
    command = parse_commands(s2s("generate", toy_model, "-i", name, code=2).err)[0]
    assert [json.loads(line)["output"] for line in s2s(*command, "--json").lines] == ["A B C", "F E D"]


@pytest.mark.parametrize(
    "content",
    [
        "Yes, please\nNo, thanks\nWell, maybe\n",
        "No, thanks\n1, 2\n",
        "Smith, John\nDoe, Jane\n",
        "12 oak st,dover\n7 elm ave,salem\n",
        "1,5 kg\n2,5 kg\n3,5 kg\n",
        'Hello\n"Come in," he said.\nWell, no.\n',
        "{name} left\n{name} came\n",
    ],
)
def test_text_with_separators_is_decoded(s2s, toy_model, content):
    assert len(s2s("generate", toy_model, stdin=content).lines) == content.count("\n")


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_json_lines_are_decoded_by_model_trained_on_json(s2s, tokenizer):
    pairs = [(json.dumps({"word": word}), target) for word, target in make_toy_pairs(100)]
    Path("pairs.jsonl").write_text("".join(json.dumps({"source": x, "target": y}) + "\n" for x, y in pairs))
    s2s_cli.preprocess("pairs.jsonl", tokenizer=tokenizer)
    model = s2s_cli.train(steps=2, **TINY_OPTIONS).path
    assert len(s2s("generate", model, stdin='{"word": "abc"}\n{"word": "fed"}\n').lines) == 2


@requires_symlinks
def test_model_and_data_files_are_never_replaced(s2s, toy_model, toy_data):
    shutil.copytree(toy_model, "model")
    shutil.copytree(toy_data, "data")
    Path("symbolic.txt").symlink_to("data/test.tgt")
    Path("alias").symlink_to("model")
    Path("hard.txt").hardlink_to("data/test.src")
    for name in ("model/model.json", "data/test.tgt", "symbolic.txt", "alias/best.safetensors", "data/corpus.json"):
        expected = Path(name).read_bytes()
        s2s("generate", toy_model, "-o", name, "--overwrite", stdin="abc\n", code=2)
        assert Path(name).read_bytes() == expected
    s2s("generate", toy_model, "-o", "hard.txt", stdin="abc\n", code=2)
    for name in ("model/out.txt", "model.json") * 2:
        s2s("generate", toy_model, "-o", name, stdin="abc\n")


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl", "out.tsv.gz", "out.txt"])
def test_only_unedited_output_is_replaced(s2s, toy_model, name):
    command = ("generate", toy_model, "-o", name)
    for content in ("abc\n", "abc\n", "fed\n"):
        s2s(*command, stdin=content)
    edited = Path(name).read_bytes() + b"correction\n"
    Path(name).write_bytes(edited)
    assert "--overwrite" in s2s(*command, stdin="abc\n", code=2).err
    assert Path(name).read_bytes() == edited
    s2s(*command, "--overwrite", stdin="abc\n")
    assert Path(name).read_bytes() != edited and list(Path().iterdir()) == [Path(name)]


def test_table_saved_during_decoding_is_preserved(s2s, toy_model, monkeypatch):
    decode = Generator.decode

    def save_and_decode(*arguments, **options):
        Path("out.csv").write_text("correction\n")
        return decode(*arguments, **options)

    monkeypatch.setattr(Generator, "decode", save_and_decode)
    s2s("generate", toy_model, "-o", "out.csv", stdin="abc\n", code=2)
    assert Path("out.csv").read_text() == "correction\n"


@pytest.mark.parametrize("constructor", ["builtins.dict", "pandas.DataFrame", "pyarrow.table"])
def test_generator_reads_single_column_and_rejects_several(toy_model, constructor):
    module, name = constructor.split(".")
    make_table = getattr(pytest.importorskip(module), name)
    model, words = s2s_cli.load(toy_model), ["abc", "fed"]
    for call in (model.generate, model.search, lambda x: model.force(x, x), lambda x: model.likelihood(x, x)):
        assert call(make_table({"en": words})) == call(words)
        with pytest.raises(UserError):
            call(make_table({"en": words, "de": words}))


def test_piped_table_notes_name_standard_input(s2s, toy_model):
    result = s2s("generate", toy_model, "-s", "word", stdin="word\tid\nabc\t1\nfed\t2\t3\nbad\t4\n")
    assert result.err.count("standard input: ") == 2 and "s2s-" not in result.err
