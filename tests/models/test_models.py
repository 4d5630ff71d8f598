"""The networks against independent references, and their conformance to the model interface."""

import json

import pytest
import torch
from support import ROOT
from torch import nn

from s2s_cli.config.models import RecurrentConfig
from s2s_cli.models import kernels
from s2s_cli.models.interface import SourceBatch, Targets, Vocabulary
from s2s_cli.models.layers import Dropout, Head, reseed_thread_rng
from s2s_cli.models.recurrent import build_recurrent_model, decoder
from s2s_cli.models.recurrent import model as model_module
from s2s_cli.models.recurrent.layer import RecurrentLayer, encode_fused
from s2s_cli.models.recurrent.model import RecurrentModel
from s2s_cli.plugin import check_architecture
from s2s_cli.registry import BUILT_IN_ARCHITECTURES

SOURCE = SourceBatch(torch.tensor([[4, 5, 6]]))


def build_small_model(**options):
    torch.manual_seed(0)
    defaults = {"hidden": 6, "embedding": 6, "members": 1, "dropout": 0, "embedding_dropout": 0}
    return build_recurrent_model(RecurrentConfig(**defaults | options), Vocabulary(9, 9))


def compute_features(model):
    return model.advance(SOURCE.tokens, *model.start(SOURCE))[0]


def convert_layer_weights(weights, prefix, layer_index, cell):
    """Convert one layer of a torch.nn.LSTM or GRU to the state dict of a `RecurrentLayer`."""

    def concatenate_directions(name):
        return torch.cat(
            [
                weights[key]
                for suffix in ("", "_reverse")
                if (key := f"{prefix}{name}_l{layer_index}{suffix}") in weights
            ]
        )

    converted = {
        "input.weight": concatenate_directions("weight_ih"),
        "hidden.weight": concatenate_directions("weight_hh"),
    }
    if cell == "lstm":
        return converted | {"input.bias": concatenate_directions("bias_ih") + concatenate_directions("bias_hh")}
    return converted | {
        "input.bias": concatenate_directions("bias_ih"),
        "hidden.bias": concatenate_directions("bias_hh"),
    }


def load_reference_model(case):
    reference_weights = {name: torch.tensor(value) for name, value in case["weights"].items()}
    size = case["decoder_hidden"]
    sizes = {name: case[name] for name in ("cell", "bidirectional", "layers", "embedding")}
    config = RecurrentConfig(**sizes, hidden=size, peek=case["peek"] or "none", dropout=0, embedding_dropout=0)
    model = RecurrentModel(config, Vocabulary(len(reference_weights["encoder.embedding.weight"]), 10))
    weights = {f"head.output.{name}": reference_weights[f"output.{name}"] for name in ("weight", "bias")}
    for module_name in ("encoder", "decoder"):
        weights[f"{module_name}.tokens.embedding.weight"] = reference_weights[f"{module_name}.embedding.weight"]
        for index in range(case["layers"]):
            layer = convert_layer_weights(reference_weights, f"{module_name}.rnn.", index, case["cell"])
            weights |= {f"{module_name}.layers.{index}.{name}": value for name, value in layer.items()}
    if case["peek"] == "concat":
        first_weight_name = "decoder.layers.0.input.weight"
        weights["decoder.peek_gates.weight"], weights[first_weight_name] = weights[first_weight_name].split(
            [size, case["embedding"]], 1
        )
    for part in "hc":
        if (weight := reference_weights.get(f"peek_{part}.weight")) is not None:
            weights[f"decoder.peek_context.{part}.weight"], weights[f"decoder.peek_state.{part}.weight"] = weight.chunk(
                2, 1
            )
            weights[f"decoder.peek_context.{part}.bias"] = reference_weights[f"peek_{part}.bias"]
    model.load_state_dict(weights)
    return model.eval()


@pytest.mark.parametrize("name", ["plain-lstm", "peek-concat-lstm", "peek-state-bilstm", "peek-state-bigru"])
def test_logits_match_reference_implementations(name):
    case = json.loads((ROOT / "tests/reference" / f"{name}.json").read_text())
    model, inputs = load_reference_model(case), torch.tensor(case["decoder_input"])
    memory, state = model.start(SourceBatch(torch.tensor(case["source"])))
    if case["peek"] != "state":
        state["c0"] = torch.zeros_like(state["c0"])
    logits = model.head(model.advance(inputs, memory, state)[0])
    torch.testing.assert_close(logits, torch.tensor(case["logits_teacher_forced"]), atol=1e-5, rtol=0)
    token = inputs[:, :1]
    with torch.no_grad():
        for expected in zip(*case.get("logits_free_running", [])):
            features, state = model.advance(token, memory, state)
            torch.testing.assert_close(model.head(features[:, 0]), torch.tensor(expected), atol=1e-5, rtol=0)
            token = model.head(features).argmax(-1)


@pytest.mark.parametrize("name", [name for name in BUILT_IN_ARCHITECTURES if name != "edit-bilstm"])  # no --layers
@pytest.mark.parametrize("layers", [1, 2])
def test_built_in_architecture_conforms(name, layers):
    check_architecture(BUILT_IN_ARCHITECTURES[name], layers=layers)


@pytest.mark.parametrize("name", ["attn-bilstm", "attn-gru"])
@pytest.mark.parametrize(
    "options",
    [
        {"attention": "additive"},
        {"input_feeding": True},
        {"peek": "state", "attention": "none"},
        {"peek": "state", "input_feeding": True},
        {"peek": "concat", "projection": False, "tie_embeddings": False},
    ],
    ids=str,
)
def test_decoder_options_conform(name, options):
    check_architecture(BUILT_IN_ARCHITECTURES[name], layers=2, **options)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("fused", [False, True], ids=["scan", "fused"])
def test_layer_matches_torch_on_packed_sequences(cell, directions, fused):
    torch.manual_seed(0)
    reference = {"lstm": nn.LSTM, "gru": nn.GRU}[cell](3, 4, bidirectional=directions == 2)
    layer = RecurrentLayer(cell, 3, 4, directions)
    layer.load_state_dict(convert_layer_weights(reference.state_dict(), "", 0, cell))
    inputs, lengths = torch.randn(6, 3, 3, requires_grad=True), torch.tensor([6, 1, 4])
    padding = torch.arange(6)[:, None] >= lengths

    packed, state = reference(nn.utils.rnn.pack_padded_sequence(inputs, lengths, enforce_sorted=False))
    state_tensors = state if cell == "lstm" else [state]
    expected = [
        nn.utils.rnn.pad_packed_sequence(packed)[0][~padding],
        *(torch.cat(list(tensor), -1) for tensor in state_tensors),
    ]
    if fused:
        outputs, (state,) = encode_fused([layer], inputs, padding, None, Dropout(0))
    else:
        outputs, state = layer.encode(layer.input(inputs), padding)
    actual = [outputs[~padding], *state]
    torch.testing.assert_close(actual, expected)

    grad_outputs = [torch.randn_like(value) for value in actual]
    input_grad, *parameter_grads = torch.autograd.grad(expected, [inputs, *reference.parameters()], grad_outputs)
    expected_grads = convert_layer_weights(dict(zip(reference.state_dict(), parameter_grads)), "", 0, "gru")
    grads = torch.autograd.grad(actual, [inputs, *layer.parameters()], grad_outputs)
    torch.testing.assert_close(list(grads), [input_grad, *(expected_grads[name] for name in layer.state_dict())])


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("options", [{"peek": "concat"}, {"attention": "monotonic"}], ids=str)
def test_fused_model_matches_scan(cell, options, monkeypatch):
    model = build_small_model(cell=cell, bidirectional=True, embedding=4, layers=2, **options)
    sources, tokens = torch.tensor([[4, 5, 6, 8], [7, 8, 0, 0]]), torch.randint(4, 9, (2, 3))

    def compute_loss_and_gradients(fused):
        for module in (model_module, decoder):
            monkeypatch.setattr(module, "uses_fused_kernel", lambda *_: fused)
        memory, state = model.start(SourceBatch(sources, are_tags=sources == 8))
        features = model.advance(tokens, memory, state)[0].flatten(0, 1)
        loss, _ = model.loss(features, memory, torch.tensor([0, 0, 0, 1, 1, 1]), Targets(tokens.flatten()))
        return [loss, *(grad.to_dense() for grad in torch.autograd.grad(loss, list(model.parameters())))]

    torch.testing.assert_close(compute_loss_and_gradients(True), compute_loss_and_gradients(False))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_layer_jacobian_matches_finite_differences(cell):
    torch.manual_seed(0)
    layer = RecurrentLayer(cell, 2, 3).double()
    state = [torch.randn(2, 3, dtype=torch.double, requires_grad=True) for _ in layer.cell.state_names]
    gates = torch.randn(4, 2, layer.gate_size, dtype=torch.double, requires_grad=True)

    def run_layer(gates, *state):
        outputs, final_state = layer(gates, state)
        return torch.cat([outputs.flatten(), *(tensor.flatten() for tensor in final_state)])

    inputs = (gates, *state)
    for input_index, tensor in enumerate(inputs):
        # The backward pass frees its saved tensors, so each row needs a new forward pass.
        rows = [torch.autograd.grad(run_layer(*inputs)[n], tensor)[0].flatten() for n in range(len(run_layer(*inputs)))]
        columns = []
        for delta in 1e-6 * torch.eye(tensor.numel(), dtype=torch.double):
            above, below = list(inputs), list(inputs)
            above[input_index], below[input_index] = tensor + delta.view_as(tensor), tensor - delta.view_as(tensor)
            columns.append((run_layer(*above) - run_layer(*below)) / 2e-6)
        torch.testing.assert_close(torch.stack(rows), torch.stack(columns, 1), atol=1e-8, rtol=0)


def assert_same_gradients(actual, expected, inputs):
    actual_grads, expected_grads = (torch.autograd.grad(3 * loss, inputs) for loss in (actual, expected))
    torch.testing.assert_close([grad.to_dense() for grad in actual_grads], list(expected_grads), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_chunked_loss_matches_autograd(smoothing):
    torch.manual_seed(0)
    head, features = Head(5, 40_000), torch.randn(300, 5, requires_grad=True)  # three chunks
    targets = torch.randint(40_000, (300,))
    actual, statistics = head.loss(features, targets, smoothing)
    expected = nn.functional.cross_entropy(head(features), targets, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(statistics[0], nn.functional.cross_entropy(head(features), targets, reduction="sum"))
    assert_same_gradients(actual, expected, [features, *head.parameters()])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_sampled_loss_applies_importance_weights(smoothing):
    torch.manual_seed(0)
    head, features = Head(5, 50), torch.randn(6, 5, requires_grad=True)
    targets = torch.tensor([7, 41, 7, 3, 20, 41])
    ids = torch.tensor([1, 3, 7, 12, 20, 33, 41, 49])
    importance_weights = torch.tensor([2.5, 1, 1, 9, 1, 30.25, 1, 4])  # a target represents only itself
    actual, statistics = head.loss(features, targets, smoothing, (ids, importance_weights))

    logits = head(features)
    log_normalizer = (importance_weights * logits[:, ids].exp()).sum(1).log()
    target_nll = log_normalizer - logits[range(6), targets]
    # Smoothing is uniform over all outputs, so a sampled output's target mass and probability both scale by its weight.
    sample_nll = log_normalizer[:, None] - (importance_weights * logits[:, ids].exp()).log()
    expected = (
        (1 - smoothing) * target_nll + smoothing * sample_nll @ (importance_weights / importance_weights.sum())
    ).sum()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(statistics[0], target_nll.sum())
    assert_same_gradients(actual, expected, [features, *head.parameters()])


def test_adam_update_matches_torch_adamw():
    weights, moments = torch.randn(100), torch.zeros(2, 100)
    reference = nn.Parameter(weights.clone())
    optimizer = torch.optim.AdamW([reference], lr=0.01, betas=(0.9, 0.98), weight_decay=0.1)
    for step in range(1, 5):
        reference.grad = torch.randn(100)
        for gradient, skip in ((reference.grad * 4, 0.0), (reference.grad * torch.nan, 1.0)):
            scalars = map(torch.tensor, (float(step), 4.0, skip))
            kernels.apply_adam_update(
                weights, gradient, moments, *scalars, lr=0.01, betas=(0.9, 0.98), weight_decay=0.1
            )
        optimizer.step()
    torch.testing.assert_close(weights, reference.detach())


@pytest.mark.parametrize("option", ["dropout", "embedding_dropout"])
@pytest.mark.parametrize("attention", ["none", "bilinear", "monotonic"])
def test_dropout_option_applies_only_in_training(option, attention):
    model = build_small_model(attention=attention, **{option: 0.5})
    assert not compute_features(model).equal(compute_features(model))
    assert compute_features(model.eval()).equal(compute_features(model))


def test_shortcut_adds_source_embeddings_to_attention_values():
    with_shortcut, without_shortcut = (build_small_model(attention="bilinear", shortcut=flag) for flag in (True, False))
    difference = with_shortcut.start(SOURCE)[0]["values"] - without_shortcut.start(SOURCE)[0]["values"]
    torch.testing.assert_close(difference, with_shortcut.token_embeddings()[0](SOURCE.tokens))


def test_ensemble_averages_member_probabilities():
    def compute_probs(model):
        return model.log_probs(compute_features(model)[0], {}, torch.zeros(3, dtype=int)).exp()

    ensemble = build_small_model(members=2)
    first_probs, second_probs = map(compute_probs, ensemble.get_submodels())
    torch.testing.assert_close(compute_probs(ensemble), (first_probs + second_probs) / 2)


def test_dropout_preserves_mean_and_follows_seed():
    masks = []
    for seed in (1, 1, 2):
        reseed_thread_rng(seed)
        masks.append(Dropout(0.3)(torch.ones(100_000)))
    assert (masks[0] == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert masks[0].mean() == pytest.approx(1, abs=0.01)
    assert masks[0].equal(masks[1]) and not masks[0].equal(masks[2])
