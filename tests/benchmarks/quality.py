"""Quality with default settings, on test splits. The small sets are trained with each of --seeds."""

import gzip
import math
import random
import re
import statistics
from pathlib import Path

from harness import measure_min_seconds, print_row, run_s2s, score_model

import s2s_cli
from s2s_cli.data.corpus import Corpus
from s2s_cli.scoring.changes import look_up_words
from s2s_cli.scoring.metrics import Scorer

NAMES = ["Jennifer", "Oksana", "Kwame", "Siobhan", "Xavier", "Mehmet", "Priya", "Bartholomew"]
EDITING_FILES = {  # train, valid and test
    "czech": ("cs-diacritics.train.tsv.gz", "cs-diacritics.dev.tsv.gz", "cs-diacritics.test.tsv.gz"),
    "korean": ("ko-spacing.train.tsv.gz", None, "ko-spacing.test.tsv.gz"),
    "german": ("de.train.norm", None, "de.dev.norm"),
    "dutch": ("nl.train.norm", None, "nl.dev.norm"),
}
MIN_TIMED_LINES = 5000


def prepare_data(context, name, train, valid=None, test=None, options=""):
    split_flags = [
        f"--{split} '{context.data / path}'" for split, path in {"valid": valid, "test": test}.items() if path
    ]
    run_s2s(f"preprocess '{context.data / train}' {' '.join(split_flags)} {options} --out {name}-bin")
    return name


def _train_and_score(context, name, time_limit, seed=1, options=""):
    context.train(f"{name}-bin", f"--time-limit {time_limit} --seed {seed} {options}", out=name)
    return score_model(name)


def _report_exact_match(context, label, names, time_limit, seeds=None, as_error_rate=False):
    """Print a row for each data set in `names`, and one for their mean."""
    scores = {
        name: [_train_and_score(context, name, time_limit, seed)["exact_match"] for seed in seeds or context.seeds]
        for name in names
    }
    if len(names) > 1:
        scores["mean"] = [statistics.mean(seed_scores) for seed_scores in zip(*scores.values())]
    for name, values in scores.items():
        values = [100 - value for value in values] if as_error_rate else values
        seed_scores = ", ".join(f"{value:.1f}" for value in values)
        print_row(
            f"{label}, {name}, {time_limit}",
            statistics.mean(values),
            "% wrong" if as_error_rate else "% exact",
            note=seed_scores,
        )


def benchmark_inflection_2022(context):
    """SIGMORPHON 2022: 700 examples of four languages."""
    files = "inflection/{0}_small.train", "inflection/{0}.dev", "inflection/{0}.gold"
    names = [
        prepare_data(context, code, *(path.format(code) for path in files)) for code in ("ang", "hun", "kor", "tur")
    ]
    _report_exact_match(context, "Inflection 2022", names, "60s")


def benchmark_inflection_2017(context):
    """CoNLL-SIGMORPHON 2017: 100 examples of two languages."""
    files = "inflection/{0}-train-low", "inflection/{0}-dev", "inflection/{0}-uncovered-test"
    names = [prepare_data(context, name, *(path.format(name) for path in files)) for name in ("german", "spanish")]
    _report_exact_match(context, "Inflection 2017", names, "30s")


def prepare_pronunciation_data(context, directory, codes):
    splits = "train", "dev", "test"
    return [
        prepare_data(context, f"g2p-{code}", *(f"{directory}/{code}_{split}.tsv" for split in splits)) for code in codes
    ]


def benchmark_g2p_low(context):
    """SIGMORPHON 2021: 800 words of five languages."""
    names = prepare_pronunciation_data(context, "g2p-low", ("ady", "ice", "ita", "lav", "rum"))
    _report_exact_match(context, "Pronunciation", names, "40s", as_error_rate=True)


def benchmark_g2p(context):
    """SIGMORPHON 2021: 8,000 words of three languages."""
    _report_exact_match(
        context,
        "Pronunciation",
        prepare_pronunciation_data(context, "g2p", ("kor", "fre", "hun")),
        "3m",
        [1],
        as_error_rate=True,
    )


def benchmark_cmudict(context):
    """CMUdict without stress, on an automatic split; any listed pronunciation is correct."""
    with gzip.open(context.data / "cmudict/cmudict.dict.gz", "rt") as lexicon, Path("cmudict.tsv").open("w") as table:
        for line in lexicon:
            word, phones = line.partition("#")[0].strip().split(" ", 1)
            print(re.sub(r"\(\d+\)$", "", word), re.sub(r"\d", "", phones), sep="\t", file=table)
    _report_exact_match(
        context, "Pronunciation", [prepare_data(context, "cmudict", Path("cmudict.tsv").resolve())], "5m", [1], True
    )


def benchmark_cleaning(context):
    """Street addresses, and historical Swedish spelling."""
    addresses = prepare_data(context, "addresses", "addresses/train.csv", test="addresses/test.csv")
    swedish = prepare_data(
        context, "swedish", *(f"spelling/swedish-gaw.{split}.txt" for split in ("train", "dev", "test"))
    )
    for name in (addresses, swedish):
        _report_exact_match(context, "Cleaning", [name], "60s", [1])


def _measure_editing(context, name, seed):
    """Train one model, and return its measurements by label and unit."""
    scores = _train_and_score(context, name, "60s", seed)
    baselines = scores["analysis"]["baselines"]
    generator, corpus = s2s_cli.load(name), Corpus.open(f"{name}-bin")
    sources, references = map(list, zip(*corpus.read_pairs("test")))
    scorer = Scorer([[reference] for reference in references])

    def compute_damage(outputs):
        return scorer.compute_metrics(outputs, ["word_error_rate"])["word_error_rate"]

    timed_lines = sources * math.ceil(MIN_TIMED_LINES / len(sources))
    lookup_outputs = look_up_words(references, generator.processor, lambda: corpus)
    return {
        ("word error rate", "%"): scores["word_error_rate"],
        ("unchanged input", "%"): baselines["copy"],
        ("word lookup", "%"): baselines["word_lookup"],
        ("damage", "%"): compute_damage(generator.generate(references)),
        ("word lookup's damage", "%"): compute_damage(lookup_outputs),
        ("decoding", "lines/s"): len(timed_lines) / measure_min_seconds(lambda: generator.generate(timed_lines)),
    }


def benchmark_editing(context):
    """Running text in four languages. Damage is the word error rate when the references are the input."""
    for language, files in EDITING_FILES.items():
        name = prepare_data(context, f"editing-{language}", *(file and f"editing/{file}" for file in files))
        runs = [_measure_editing(context, name, seed) for seed in context.seeds]
        for label, unit in runs[0]:
            values = [run[label, unit] for run in runs]
            value_range = f"{min(values):,.2f} to {max(values):,.2f}"
            print_row(f"Editing, {language}, 60s: {label}", statistics.mean(values), unit, note=value_range)


def substitute_names_and_numbers(lines):
    """Replace Tom or the numbers in Korean `lines`. Yield (kind, new line, strings that the output must contain)."""
    rng = random.Random(1)
    for line in lines:
        if "톰" in line:
            name = rng.choice(NAMES)
            yield "names", line.replace("톰", name), [name]
        if re.search(r"\d", line):
            for _ in range(5):
                changed = re.sub(r"\d+(?:[.,:]\d+)*", lambda _: str(rng.randint(10, 10 ** rng.randint(2, 4))), line)
                yield "numbers", changed, re.findall(r"\d+", changed)


def check_copying(model, lines):
    """Return, for names and for numbers, whether each occurs in the output of its line."""
    cases, is_copied = list(substitute_names_and_numbers(lines)), {"names": [], "numbers": []}
    for (kind, _, expected_texts), output in zip(cases, model.generate([line for _, line, _ in cases])):
        is_copied[kind] += [text in re.findall(r"[A-Za-z]+|\d+", output) for text in expected_texts]
    return is_copied


def benchmark_tatoeba(context):
    """Korean to English, and how many names and numbers it copies."""
    scores = _train_and_score(context, prepare_data(context, "tatoeba", "tatoeba-kor-eng/kor-eng.tsv"), "2m")
    print_row("Tatoeba, Korean to English, 2m", scores["bleu"], "BLEU", note=f"chrF {scores['chrf']:.1f}")
    lines = sorted(set(Path("tatoeba-bin/test.src").read_text("utf-8").splitlines()))
    for kind, is_copied in check_copying(s2s_cli.load("tatoeba"), lines).items():
        print_row(f"Tatoeba, {kind} copied", 100 * statistics.mean(is_copied), "%", note=f"of {len(is_copied)}")


def benchmark_multi30k(context):
    """German to English, with the default architecture."""
    prepare_data(context, "de-en", "multi30k", options="-s de -t en")
    print_row("Multi30k, 10m", _train_and_score(context, "de-en", "10m")["bleu"], "BLEU")


def benchmark_multi30k_peeky(context):
    """German to English, with `peeky-bigru`."""
    prepare_data(context, "peeky", "multi30k", options="-s de -t en")
    print_row(
        "Multi30k, `peeky-bigru`, 10m",
        _train_and_score(context, "peeky", "10m", options="--arch peeky-bigru")["bleu"],
        "BLEU",
    )


def benchmark_penn_treebank(context):
    """The language model."""
    scores = _train_and_score(context, prepare_data(context, "treebank", "ptb", options="--lm"), "10m")
    print_row("Penn Treebank, 10m", scores["perplexity"], "perplexity")
