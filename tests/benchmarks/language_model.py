"""The language model compared with a plain torch.nn.LSTM training loop of the same size."""

import torch
from harness import measure_median_seconds, print_row
from torch import nn

VOCAB_SIZE, HIDDEN_SIZE, BATCH_SIZE, WINDOW_LENGTH = 10_000, 256, 40, 35


def _measure_baseline_rate():
    embedding, lstm, output = (
        nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE),
        nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE),
        nn.Linear(HIDDEN_SIZE, VOCAB_SIZE),
    )
    output.weight = embedding.weight
    parameters = list(nn.ModuleList([embedding, lstm, output]).parameters())
    optimizer, text = torch.optim.Adam(parameters), torch.randint(VOCAB_SIZE, (WINDOW_LENGTH + 1, BATCH_SIZE))

    def step():
        optimizer.zero_grad()
        logits = output(nn.functional.dropout(lstm(embedding(text[:-1]))[0], 0.2))
        nn.functional.cross_entropy(logits.flatten(0, 1), text[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return BATCH_SIZE * WINDOW_LENGTH / measure_median_seconds(step, 25)


def benchmark_language_model(context):
    """Penn Treebank, tokens per second."""
    context.prepare_ptb()
    size_options = f"--hidden {HIDDEN_SIZE} --embedding {HIDDEN_SIZE} --layers 1"
    size_options += f" --batch-size {BATCH_SIZE} --window {WINDOW_LENGTH} --device cpu"
    baseline_rate, options = _measure_baseline_rate(), f"{size_options} --dropout 0.2 --embedding-dropout 0"
    print_row(
        "`lstm-lm`, all outputs",
        context.measure_training_rate("ptb", f"{options} --steps 40 --sampled-outputs 0"),
        "tokens/s",
        baseline_rate,
    )
    print_row(
        "`lstm-lm`, sampled softmax (default)",
        context.measure_training_rate("ptb", f"{options} --steps 120"),
        "tokens/s",
        baseline_rate,
    )
