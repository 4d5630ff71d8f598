"""Measure s2s, and print a Markdown table. Run nothing else meanwhile.

$S2S_DATA names a directory that holds multi30k/, g2p/ and ptb/, as the recipes download them.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for the tests' support module

import calibration
import corpora
import decoding
import defaults
import gpu
import language_model
import preprocessing
import quality
import scoring
import searching
import serving
import tables
import training
from harness import BenchmarkContext

CPU_SECTIONS = {
    "speed": training.benchmark_throughput,
    "quality": training.benchmark_time_to_quality,
    "defaults": defaults.benchmark_defaults,
    "without_fork": defaults.benchmark_without_fork,
    "million": defaults.benchmark_million_pairs,
    "variants": training.benchmark_variants,
    "conditions": training.benchmark_adverse_conditions,
    "tiny": training.benchmark_tiny_models,
    "workers": training.benchmark_workers,
    "bf16": training.benchmark_bf16,
    "lm": language_model.benchmark_language_model,
    "decode": decoding.benchmark_decoding,
    "stream": decoding.benchmark_streaming,
    "searches": searching.benchmark_searches,
    "architectures": searching.benchmark_architectures,
    "scoring": scoring.benchmark_scoring,
    "startup": decoding.benchmark_startup,
    "serve": serving.benchmark_server_speed,
    "serve_long": serving.benchmark_server_memory,
    "tables": tables.benchmark_tables,
    "preprocess": preprocessing.benchmark_preprocessing,
    "readers": preprocessing.benchmark_readers,
    "scale": preprocessing.benchmark_scaling,
}
SECTIONS = CPU_SECTIONS | {
    "inflection_2022": quality.benchmark_inflection_2022,
    "inflection_2017": quality.benchmark_inflection_2017,
    "g2p_low": quality.benchmark_g2p_low,
    "g2p": quality.benchmark_g2p,
    "cmudict": quality.benchmark_cmudict,
    "cleaning": quality.benchmark_cleaning,
    "editing": quality.benchmark_editing,
    "tatoeba": quality.benchmark_tatoeba,
    "multi30k": quality.benchmark_multi30k,
    "multi30k_peeky": quality.benchmark_multi30k_peeky,
    "penn_treebank": quality.benchmark_penn_treebank,
    "backtranslation": corpora.benchmark_backtranslation,
    "calibration": calibration.benchmark_calibration,
    "gpu": gpu.benchmark_gpu,
}


def main():
    listing = "\n".join(f"  {name:17}{section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help="by default, all that measure speed on a CPU")
    parser.add_argument("--peer", help="the command that runs OpenNMT-py; see docs/performance.md")
    parser.add_argument("--decoding-peer", help="the command that runs CTranslate2, likewise")
    parser.add_argument("--baseline", help="a checkout of another version of s2s, to compare with this one")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs each small quality set gets")
    parser.add_argument("--work", help="keep data and models in this directory, for later runs")
    arguments = parser.parse_args()
    if "S2S_DATA" not in os.environ or set(arguments.sections) - SECTIONS.keys():
        parser.error(f"set S2S_DATA, and choose sections from: {', '.join(SECTIONS)}")
    data, baseline = Path(os.environ["S2S_DATA"]).resolve(), arguments.baseline and Path(arguments.baseline).resolve()
    context = BenchmarkContext(data, arguments.peer, arguments.decoding_peer, baseline, range(1, arguments.seeds + 1))
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(arguments.work or temporary_directory).mkdir(exist_ok=True)
        with contextlib.chdir(arguments.work or temporary_directory):
            print("| Work | s2s | Peer | Ratio | Notes |\n|---|--:|--:|--:|---|")
            for name in arguments.sections or CPU_SECTIONS:
                SECTIONS[name](context)


if __name__ == "__main__":
    main()
