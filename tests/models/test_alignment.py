"""Monotonic attention and the pointer against brute-force sums, written from the equations in the manual."""

import itertools

import pytest
import torch
from torch import nn

from s2s_cli.config.models import RecurrentConfig
from s2s_cli.data.tokenizers import EOS_ID, PAD, UNK_ID
from s2s_cli.models.interface import SourceBatch, Targets, Vocabulary
from s2s_cli.models.recurrent import alignment, build_recurrent_model
from s2s_cli.plugin import check_architecture
from s2s_cli.registry import BUILT_IN_ARCHITECTURES

OUTPUT_COUNT = 9
EXTENDED_ID = OUTPUT_COUNT
SOURCES = torch.tensor([[4, UNK_ID, 5, 4], [6, 7, PAD, PAD]])
COPY_IDS = torch.tensor([[4, EXTENDED_ID, PAD, 4], [8, 7, PAD, PAD]])
TARGETS = torch.tensor([[EXTENDED_ID, 4, 6, EOS_ID], [7, EOS_ID, PAD, PAD]])
INPUTS = torch.tensor([[EOS_ID, EXTENDED_ID, 4, 6], [EOS_ID, 7, PAD, PAD]])
BATCH = SourceBatch(SOURCES, copy_ids=COPY_IDS, slot_count=1)
TARGET_MASK = TARGETS != PAD
MEMORY_INDICES = TARGET_MASK.nonzero()[:, 0]


def build_small_model(attention):
    torch.manual_seed(0)
    sizes = {"hidden": 6, "members": 1, "embedding": 4, "bidirectional": True, "dropout": 0, "embedding_dropout": 0}
    model = build_recurrent_model(RecurrentConfig(attention=attention, copy=True, **sizes), Vocabulary(8, OUTPUT_COUNT))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.7)
    return model


def compute_training_loss(model):
    memory, state = model.train().start(BATCH)
    features, _ = model.advance(INPUTS, memory, state)
    return model.loss(features[TARGET_MASK], memory, MEMORY_INDICES, Targets(TARGETS[TARGET_MASK]))


@torch.no_grad()
def compute_decoding_log_probs(model):
    memory, state = model.eval().start(BATCH)
    return model.log_probs(model.advance(INPUTS, memory, state)[0][TARGET_MASK], memory, MEMORY_INDICES)


def sum_over_alignments(model, row):
    memory, state = model.train().start(BATCH)
    output_probs, jump_weights, position_weights = (
        table[row] for table in model.predict_cells(model.advance(INPUTS, memory, state)[0], memory)
    )
    copy_ids, target = [PAD, *COPY_IDS[row][SOURCES[row] != PAD].tolist(), PAD], TARGETS[row][TARGET_MASK[row]].tolist()

    def get_transition_weight(step, start, end):
        return jump_weights[step, start, min(end - start, 3)] * position_weights[step, end]

    total = 0
    for path in itertools.combinations_with_replacement(range(len(copy_ids)), len(target)):
        path_prob = 1
        for step, (start, end, token) in enumerate(zip((0, *path), path, target)):
            transition_prob = get_transition_weight(step, start, end) / sum(
                get_transition_weight(step, start, other) for other in range(start, len(copy_ids))
            )
            generation_prob = output_probs[step, end, token] if token != EXTENDED_ID else 0
            path_prob = (
                path_prob
                * transition_prob
                * (generation_prob + output_probs[step, end, UNK_ID] * (copy_ids[end] == token))
            )
        total = total + path_prob
    return total.log()


def compute_gradients(loss, model):
    return [grad.to_dense() for grad in torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


@pytest.mark.parametrize("chunk_elements", [10**6, 1], ids=["one chunk", "one step per chunk"])
def test_forward_algorithm_matches_sum_over_alignments(chunk_elements, monkeypatch):
    monkeypatch.setattr(alignment, "MAX_CHUNK_ELEMENTS", chunk_elements)
    model = build_small_model("monotonic")
    expected, actual = -sum(sum_over_alignments(model, line) for line in (0, 1)), compute_training_loss(model)[0]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(actual, model), compute_gradients(expected, model), atol=2e-3, rtol=1e-3
    )
    torch.testing.assert_close(
        -compute_decoding_log_probs(model).gather(1, TARGETS[TARGET_MASK][:, None]).sum(), expected
    )


def test_pointer_matches_explicit_mixture():
    model = build_small_model("bilinear")
    memory, state = model.start(SourceBatch(SOURCES))
    features, state = model.advance(INPUTS.masked_fill(INPUTS == EXTENDED_ID, UNK_ID), memory, state)
    generation_probs = nn.functional.pad(model.head(features).softmax(-1), (0, 1))
    pointer = nn.functional.normalize(state["attention"] * (COPY_IDS != PAD)[:, None], p=1, dim=-1)
    probs = generation_probs + generation_probs[..., UNK_ID, None] * (
        pointer @ nn.functional.one_hot(COPY_IDS, OUTPUT_COUNT + 1).float()
    )
    expected, (actual, statistics) = (
        -probs[TARGET_MASK].gather(1, TARGETS[TARGET_MASK][:, None]).log().sum(),
        compute_training_loss(model),
    )
    torch.testing.assert_close([actual, statistics[0]], [expected, expected])
    torch.testing.assert_close(
        compute_gradients(actual, model), compute_gradients(expected, model), atol=1e-4, rtol=1e-3
    )
    torch.testing.assert_close(compute_decoding_log_probs(model)[:, EOS_ID:].exp(), probs[TARGET_MASK][:, EOS_ID:])


def test_monotonic_loss_saves_no_cell_activations():
    sizes = {"hidden": 16, "members": 1, "embedding": 64, "dropout": 0, "embedding_dropout": 0}
    model = build_recurrent_model(RecurrentConfig(attention="monotonic", copy=True, **sizes), Vocabulary(500, 500))
    tokens, saved_bytes = torch.randint(4, 500, (1, 200)), {}

    def record_saved_tensor(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        memory, state = model.start(SourceBatch(tokens, copy_ids=tokens))
        model.loss(model.advance(tokens, memory, state)[0][0], memory, torch.zeros(200, dtype=int), Targets(tokens[0]))
    assert sum(saved_bytes.values()) < 4 * 40 * 200**2  # 40 floats per cell; its activations would take 564


@pytest.mark.parametrize(
    "options",
    [
        {"attention": "monotonic", "copy": True},
        {"attention": "monotonic", "layers": 2, "cell": "gru", "bidirectional": False},
        {"attention": "monotonic", "copy": True, "members": 2},
        {"attention": "bilinear", "copy": True},
        {"attention": "additive", "copy": True, "input_feeding": True, "members": 2},
    ],
    ids=str,
)
def test_copying_and_monotonic_options_conform(options):
    check_architecture(BUILT_IN_ARCHITECTURES["attn-bilstm"], **options)
