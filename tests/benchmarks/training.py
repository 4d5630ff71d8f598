"""Training speed, time to quality, and memory."""

import random
import subprocess
import sys
from pathlib import Path

import torch
from arithmetic import format_utilization
from harness import print_row, run_s2s, score_model, write_addition_pairs

from s2s_cli.models.kernels import has_bf16

JOINT_OPTIONS = "--joint --vocab-size 8000"
PEER_MODEL_OPTIONS = (
    "--hidden 512 --embedding 256 --no-tie-embeddings --batch-tokens 2000 --sampled-outputs 0 --dropout 0.3"
)
TUNED_OPTIONS = "--hidden 256 --embedding 256 --batch-tokens 1000 --dropout 0.15 --embedding-dropout 0"
PEER_MODEL_FLOPS = 45e6  # per target token, without optimizations


def benchmark_throughput(context):
    """Tokens per second on the peer's larger model."""
    data, peer = (
        context.prepare_multi30k("joint", JOINT_OPTIONS),
        context.run_peer("train same --steps 80").get("tokens_per_s"),
    )
    if context.baseline:
        run_s2s(
            f"preprocess '{context.data}/multi30k' -s de -t en --out joint-baseline {JOINT_OPTIONS}",
            checkout=context.baseline,
        )
    for name in ["fp32"] + ["bf16"] * has_bf16(torch.device("cpu")):
        options = (
            f"{PEER_MODEL_OPTIONS} --embedding-dropout 0 --steps 80 --validations 1 --precision {name} --device cpu"
        )
        measurement, progress = context.train(data, f"{options} --optimizer adam", memory=True)
        note = f"{format_utilization(progress['rate'] * PEER_MODEL_FLOPS, name)}; {measurement.megabytes:,.0f} MB"
        print_row(f"Train `same`, {name}", progress["rate"], "tokens/s", peer, note)
        if context.baseline:
            _, progress = context.train("joint-baseline", options, out="scratch-baseline", checkout=context.baseline)
            print_row(f"Train `same`, {name}, baseline", progress["rate"], "tokens/s", peer)


def benchmark_time_to_quality(context):
    """The peer's best run, against our defaults in a tenth, an eighth and a sixth of its time."""
    seconds = context.run_peer("train tuned --steps 1500").get("seconds")
    peer_bleu = context.run_peer("decode tuned --beam 5").get("bleu")

    def measure_time_to_quality(name, data, speedup, **settings):
        measurement, _ = context.train(data, f"--time-limit {(seconds or 300) / speedup:.0f}s", out=name, **settings)
        note = f"BLEU {score_model(name, **settings)['bleu']:.1f}" + (f" against {peer_bleu:.1f}" if peer_bleu else "")
        print_row(
            f"Time to quality, whole process: {name}", measurement.seconds, "s", seconds, note, lower_is_better=True
        )

    data = context.prepare_multi30k()
    for speedup in (10, 8, 6):
        measure_time_to_quality("defaults", data, speedup)
    if context.baseline:
        run_s2s(f"preprocess '{context.data}/multi30k' -s de -t en --out multi30k-baseline", checkout=context.baseline)
        for speedup in (6, 3):
            measure_time_to_quality("baseline", "multi30k-baseline", speedup, checkout=context.baseline)


def benchmark_bf16(context):
    """Test BLEU after 400 steps, in bf16 and in fp32."""
    if has_bf16(torch.device("cpu")):
        bleu, data = {}, context.prepare_multi30k()
        for name in ("bf16", "fp32"):
            context.train(data, f"--steps 400 --validations 1 --precision {name} --device cpu")
            bleu[name] = score_model("scratch")["bleu"]
        print_row("Training in bf16", bleu["bf16"], "BLEU", note=f"{bleu['fp32']:.1f} in fp32")


def benchmark_variants(context):
    """Each cell and decoder, and the cost of options that feed outputs back."""
    data, rates = context.prepare_multi30k(), {}
    for arch in ("bilstm", "bigru", "peeky-bilstm", "peeky-bigru", "attn-bilstm", "attn-bigru"):
        rates[arch], two_layer_rate = (
            context.measure_training_rate(data, f"{TUNED_OPTIONS} --arch {arch} --layers {n} --steps {60 // n}")
            for n in (1, 2)
        )
        print_row(f"`{arch}`", rates[arch], "tokens/s", note=f"{two_layer_rate:,.0f} with two layers")
    for arch, option in [
        ("attn-bilstm", "--tf-start 0.5"),
        ("attn-bilstm", "--input-feeding"),
        ("peeky-bigru", "--peek state"),
    ]:
        rate = context.measure_training_rate(data, f"{TUNED_OPTIONS} --arch {arch} {option} --steps 40")
        print_row(f"`{arch} {option}`", rate, "tokens/s", note=f"costs {rates[arch] / rate:.2f}x")


def benchmark_adverse_conditions(context):
    """With a competing process, and with long lines and a large vocabulary."""
    data, options = context.prepare_multi30k(), f"{TUNED_OPTIONS} --steps 80"
    idle_rate = context.measure_training_rate(data, options)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            rate = context.measure_training_rate(data, options)
        finally:
            busy_process.kill()
    print_row("Beside one busy process", rate, "tokens/s", note=f"{rate / idle_rate:.0%} of {idle_rate:,.0f}")
    rng, words = random.Random(1), [f"w{n}" for n in range(32_000)]
    lines = [" ".join(rng.choices(words, k=200)) for _ in range(2000)]
    Path("long.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in zip(lines, lines[::-1])))
    Path("few.tsv").write_text(f"{lines[0]}\t{lines[1]}\n" * 8)
    run_s2s("preprocess long.tsv --valid few.tsv --test none --tokenizer word --out long")
    measurement, progress = context.train("long", f"{TUNED_OPTIONS} --steps 20 --validations 1", memory=True)
    print_row("200-token lines, 32,000 words", progress["rate"], "tokens/s", note=f"{measurement.megabytes:,.0f} MB")


def benchmark_tiny_models(context):
    """Small tasks, where start-up and Python overhead dominate."""
    run_s2s(f"preprocess {write_addition_pairs()} --reverse --pad-to 7 --out sums")
    measurement, _ = context.train("sums", "--arch peeky-lstm --time-limit 25s")
    print_row(
        "Addition, `--time-limit 25s`",
        score_model("scratch")["exact_match"],
        "% exact",
        note=f"{measurement.seconds:.1f} s in all",
    )
    measurement, progress = context.train(context.prepare_korean(), "--time-limit 1m")
    print_row(
        "Outside updates, in a one-minute run", 100 * (1 - progress["training_seconds"] / measurement.seconds), "%"
    )


def benchmark_workers(context):
    """Two one-thread workers against one two-thread process, at equal batch size and time."""
    for name, options in [("One process", ""), ("Two workers", "--workers 2 --shards 1 --batch-tokens 500")]:
        _, progress = context.train(
            context.prepare_multi30k(), f"{TUNED_OPTIONS} --time-limit 1m --device cpu {options}"
        )
        print_row(name, progress["rate"], "tokens/s", note=f"BLEU {score_model('scratch')['bleu']:.1f} after a minute")
