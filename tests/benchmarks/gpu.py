"""The GPU tests, and speed compared with an eager model that decodes one step at a time, as in common tutorials."""

import subprocess
import sys
from pathlib import Path

import torch
from harness import measure_median_seconds, print_row, score_model
from torch import nn
from training import TUNED_OPTIONS

import s2s_cli
from s2s_cli.config.training import TrainConfig
from s2s_cli.data.batching import PairBatches
from s2s_cli.data.corpus import Corpus
from s2s_cli.data.tokenizers import EOS_ID, PAD

HIDDEN_SIZE, BEAM_SIZE, BATCH_TOKENS = 256, 5, 4000


class TutorialModel(nn.Module):
    def __init__(self, source_vocab_size, target_vocab_size):
        super().__init__()
        self.source, self.target = (
            nn.Embedding(source_vocab_size, HIDDEN_SIZE),
            nn.Embedding(target_vocab_size, HIDDEN_SIZE),
        )
        self.encoder = nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE // 2, bidirectional=True, batch_first=True)
        self.cell, self.key = nn.LSTMCell(HIDDEN_SIZE, HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.combine, self.output = nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, target_vocab_size)

    def start(self, sources):
        encoded, state = self.encoder(self.source(sources))
        return (encoded, self.key(encoded), sources == PAD), [torch.cat(list(part), -1) for part in state]

    def step(self, tokens, memory, state):
        encoded, keys, padding = memory
        state = self.cell(self.target(tokens), state)
        weights = (keys @ state[0][..., None])[..., 0].masked_fill(padding, -torch.inf).softmax(-1)
        return self.output(self.combine(torch.cat([(weights[:, None] @ encoded)[:, 0], state[0]], -1)).tanh()), state


def _measure_training_rate(model, shards, device, steps):
    optimizer, batches = torch.optim.Adam(model.parameters()), shards.take_batches(steps)

    def train_epoch():
        for rows in batches:
            sources, inputs, targets = (torch.tensor(x, device=device) for x in vars(shards.build_batch(rows)).values())
            (memory, state), loss = model.start(sources), 0
            for tokens, step_targets in zip(inputs.T, targets.T):
                logits, state = model.step(tokens, memory, state)
                loss = loss + nn.functional.cross_entropy(logits, step_targets, ignore_index=PAD)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()

    return sum(map(shards.count_tokens, batches)) / measure_median_seconds(train_epoch, 3)


@torch.no_grad()
def _run_beam_search(model, sources, steps):
    """Run a batched beam search for `steps` steps, the length of the batch's longest reference."""
    memory, state = model.start(sources.repeat_interleave(BEAM_SIZE, 0))
    tokens, log_probs = (
        sources.new_full((len(sources) * BEAM_SIZE, 1), EOS_ID),
        torch.zeros(len(sources) * BEAM_SIZE, 1).to(state[0]),
    )
    beam_offsets = torch.arange(len(sources), device=sources.device)[:, None] * BEAM_SIZE
    for _ in range(steps):
        logits, state = model.step(tokens[:, -1], memory, state)
        log_probs, best_indices = (
            (log_probs.view(-1, 1) + logits.log_softmax(-1)).view(len(sources), -1).topk(BEAM_SIZE)
        )
        parents = (beam_offsets + best_indices // logits.shape[1]).flatten()
        tokens = torch.cat([tokens[parents], (best_indices % logits.shape[1]).view(-1, 1)], 1)
        state = [part[parents] for part in state]
    return tokens.tolist()


def benchmark_gpu(context, device="cuda", steps=50):
    """The GPU tests and benchmarks; needs a CUDA device."""
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", Path(__file__).parents[1]], check=True)
    corpus = Corpus.open(context.prepare_multi30k())
    processor, config = corpus.processor, TrainConfig(batch_tokens=BATCH_TOKENS, shards=1)
    model = TutorialModel(len(processor.source), len(processor.target)).to(device)
    tutorial_rate = _measure_training_rate(
        model, PairBatches(*corpus.load_training_ids(processor), config, (0, 0)), device, steps
    )
    options = f"{TUNED_OPTIONS} --batch-tokens {BATCH_TOKENS} --device {device} --steps {20 * steps}"
    print_row("Train", context.measure_training_rate(corpus.path, options), "tokens/s", tutorial_rate)
    context.train(corpus.path, f"--time-limit 20s --device {device}")
    print_row("Twenty seconds of training", score_model("scratch")["bleu"], "BLEU")

    pairs = list(corpus.read_pairs("test"))
    sources, targets = processor.encode_pairs(pairs)
    batches = [rows.numpy() for rows in torch.tensor(sources.lengths).argsort().split(128)]
    search_inputs = [
        (torch.tensor(sources.pad_rows(rows), device=device), targets.lengths[rows].max()) for rows in batches
    ]
    tutorial_rate = len(pairs) / measure_median_seconds(
        lambda: [_run_beam_search(model, *batch) for batch in search_inputs], 3
    )
    generator, lines = s2s_cli.load("scratch", device=device), [source for source, _ in pairs]
    print_row(
        "Beam 5", len(lines) / measure_median_seconds(lambda: generator.generate(lines), 3), "lines/s", tutorial_rate
    )
