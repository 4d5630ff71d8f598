"""Compare attention and the transformer with reference implementations of the equations in docs/architectures.md.

The references process one sentence at a time, so they have no padding, masks or caches.
"""

import math

import pytest
import torch
from support import TINY_OPTIONS, make_toy_pairs, write_pairs
from torch import nn

import s2s_cli
from s2s_cli.config.models import RecurrentConfig, TransformerConfig
from s2s_cli.data.tokenizers import PAD
from s2s_cli.models.interface import SourceBatch, Vocabulary
from s2s_cli.models.recurrent.model import RecurrentModel
from s2s_cli.models.transformer import Transformer

HIDDEN_SIZE, EMBEDDING_SIZE, LAYER_COUNT, HEAD_COUNT = 8, 6, 2, 2
VOCABULARY = Vocabulary(source=12, target=11)
SOURCES = [[5, 9, 6, 11, 7], [8, 10]]
DECODER_INPUTS = [[2, 7, 5, 10], [2, 9, 9, 6]]


def randomize_weights(model):
    """Use large weights, so that attention is not uniform and no bias or norm is at a value that would mask a bug."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -0.8, 0.8)
    return model.eval()


def run_padded(model, steps_per_call):
    """Return the logits [B, T, V] of both sentences in one batch, and the state after each call."""
    sources = torch.tensor([source + [PAD] * (5 - len(source)) for source in SOURCES])
    memory, state = model.start(SourceBatch(sources))
    logits, states = [], []
    for tokens in torch.tensor(DECODER_INPUTS).split(steps_per_call, 1):
        hidden_states, state = model.advance(tokens, memory, state)
        logits.append(model.head(hidden_states))
        states.append(dict(state))
    return torch.cat(logits, 1), states


def build_lstm_cell(input_weight, hidden_weight, bias):
    cell = nn.LSTMCell(input_weight.shape[1], hidden_weight.shape[1])
    cell.load_state_dict({"weight_ih": input_weight, "weight_hh": hidden_weight, "bias_ih": bias, "bias_hh": 0 * bias})
    return cell


def extract_recurrent_weights(model):
    """Map parameter names to the symbols of the equations. Only this and `build_torch_layers` use those names."""
    state_dict, config = model.state_dict(), model.config

    def get_layer_weights(prefix):
        return [state_dict[f"{prefix}.{name}"] for name in ("input.weight", "hidden.weight", "input.bias")]

    decoder = [get_layer_weights(f"decoder.layers.{n}") for n in range(LAYER_COUNT)]
    if config.input_feeding:
        decoder[0][0] = torch.cat([decoder[0][0], state_dict["decoder.feed_gates.weight"]], 1)
    components = {
        "source": state_dict["encoder.tokens.embedding.weight"],
        "target": state_dict["decoder.tokens.embedding.weight"],
        "encoder": [
            [
                build_lstm_cell(*direction)
                for direction in zip(*(stacked.chunk(2) for stacked in get_layer_weights(f"encoder.layers.{n}")))
            ]
            for n in range(LAYER_COUNT)
        ],
        "decoder": [build_lstm_cell(*weights) for weights in decoder],
        "projection W": torch.cat(
            [state_dict["decoder.project.attended.weight"], state_dict["decoder.project.hidden.weight"]], 1
        ),
        "projection b": state_dict["decoder.project.hidden.bias"],
        "output b": state_dict["head.output.bias"],
    }
    if config.attention == "bilinear":
        return components | {"W": state_dict["decoder.attention.key.weight"]}
    return components | {
        "W": state_dict["decoder.attention.query.weight"],
        "b": state_dict["decoder.attention.query.bias"],
        "U": state_dict["decoder.attention.key.weight"],
        "v": state_dict["decoder.attention.energy.weight"][0],
    }


def run_cell(cell, inputs):
    """Return the outputs of `cell` over `inputs`, and its final state."""
    outputs, state = [], None
    for x in inputs:
        state = cell(x, state)
        outputs.append(state[0])
    return torch.stack(outputs), state


def run_attention_reference(components, config, source, inputs):
    """Return the logits [T, V] and the attention weights [T, S] of one sentence."""
    source_embeddings = components["source"][source]
    encoded, states = source_embeddings, []
    for forward_cell, backward_cell in components["encoder"]:
        forward, forward_state = run_cell(forward_cell, encoded)
        backward, backward_state = run_cell(backward_cell, encoded.flip(0))
        encoded = torch.cat([forward, backward.flip(0)], 1)
        states.append(tuple(torch.cat(pair) for pair in zip(forward_state, backward_state)))

    f, logits, attention = torch.zeros(EMBEDDING_SIZE), [], []
    for e in components["target"][inputs]:
        h = torch.cat([e, f]) if config.input_feeding else e
        for n, cell in enumerate(components["decoder"]):
            states[n] = cell(h, states[n])
            h = states[n][0]
        if config.attention == "bilinear":
            scores = [4 * h @ components["W"] @ s / math.sqrt(HIDDEN_SIZE) for s in encoded]
        else:
            scores = [
                components["v"] @ torch.tanh(components["W"] @ h + components["U"] @ s + components["b"])
                for s in encoded
            ]
        weights = torch.stack(scores).softmax(0)
        a = weights @ encoded
        shortcut = weights @ source_embeddings if config.shortcut else 0
        f = torch.tanh(components["projection W"] @ torch.cat([a, h]) + components["projection b"] + shortcut)
        logits.append(components["target"] @ f + components["output b"])
        attention.append(weights)
    return torch.stack(logits), torch.stack(attention)


@pytest.mark.parametrize("attention", ["bilinear", "additive"])
@pytest.mark.parametrize("shortcut", [False, True], ids=["", "shortcut"])
@pytest.mark.parametrize("input_feeding", [False, True], ids=["", "input feeding"])
def test_attention_model_matches_equations(attention, shortcut, input_feeding):
    config = RecurrentConfig(
        bidirectional=True,
        layers=LAYER_COUNT,
        hidden=HIDDEN_SIZE,
        embedding=EMBEDDING_SIZE,
        attention=attention,
        shortcut=shortcut,
        input_feeding=input_feeding,
        projection=True,
        tie_embeddings=True,
        dropout=0,
        embedding_dropout=0,
    )
    model = randomize_weights(RecurrentModel(config, VOCABULARY))
    expected = [
        run_attention_reference(extract_recurrent_weights(model), config, *pair)
        for pair in zip(SOURCES, DECODER_INPUTS)
    ]
    for steps_per_call, training in ((4, True), (1, False)):
        with torch.set_grad_enabled(training):  # inference uses separate kernels
            logits, states = run_padded(model, steps_per_call)
        weights = torch.cat([state["attention"] for state in states], 1)
        for n, source in enumerate(SOURCES):
            torch.testing.assert_close((logits[n], weights[n, :, : len(source)]), expected[n], atol=1e-5, rtol=0)


def build_torch_layers(model):
    """Return torch's transformer layers, loaded with the weights of `model`."""

    def build_layer(layer_class, block, attentions, norms):
        torch_layer = layer_class(HIDDEN_SIZE, HEAD_COUNT, dim_feedforward=2 * HIDDEN_SIZE, dropout=0, norm_first=True)
        for name, module in attentions.items():
            attention = getattr(torch_layer, name)
            attention.in_proj_weight.data = torch.cat([module.query.weight, module.pair.weight])
            attention.in_proj_bias.data = torch.cat([module.query.bias, module.pair.bias])
            attention.out_proj.load_state_dict(module.output.state_dict())
        for index, norm_index in enumerate(norms, 1):
            getattr(torch_layer, f"norm{index}").load_state_dict(block.norms[norm_index].state_dict())
        torch_layer.linear1.load_state_dict(block.feed_forward[0].state_dict())
        torch_layer.linear2.load_state_dict(block.feed_forward[2].state_dict())
        return torch_layer

    return {
        "source": model.source.weight,
        "target": model.target.weight,
        "encoder": [
            build_layer(nn.TransformerEncoderLayer, block, {"self_attn": block.own}, (0, 1)) for block in model.encoder
        ],
        "decoder": [
            build_layer(
                nn.TransformerDecoderLayer, block, {"self_attn": block.own, "multihead_attn": block.cross}, (0, 2, 1)
            )
            for block in model.decoder
        ],
        "encoder norm": model.encoder_norm,
        "decoder norm": model.decoder_norm,
        "output b": model.head.output.bias,
    }


def embed_tokens(embedding_matrix, tokens):
    def encode_position(index):
        angles = [index / 10_000 ** (2 * n / HIDDEN_SIZE) for n in range(HIDDEN_SIZE // 2)]
        return [*map(math.sin, angles), *map(math.cos, angles)]

    return embedding_matrix[tokens] * math.sqrt(HIDDEN_SIZE) + torch.tensor(
        [encode_position(index) for index in range(len(tokens))]
    )


def run_transformer_reference(components, source, inputs):
    x = embed_tokens(components["source"], source)
    for layer in components["encoder"]:
        x = layer(x)
    x = components["encoder norm"](x)
    y = embed_tokens(components["target"], inputs)
    for layer in components["decoder"]:
        y = layer(y, x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(len(inputs)))
    return components["decoder norm"](y) @ components["target"].T + components["output b"]


@pytest.mark.parametrize("steps_per_call", [4, 1], ids=["whole", "cached"])
def test_transformer_matches_torch_layers(steps_per_call):
    model = randomize_weights(
        Transformer(TransformerConfig(layers=LAYER_COUNT, hidden=HIDDEN_SIZE, heads=HEAD_COUNT, dropout=0), VOCABULARY)
    )
    expected = [run_transformer_reference(build_torch_layers(model), *pair) for pair in zip(SOURCES, DECODER_INPUTS)]
    torch.testing.assert_close(run_padded(model, steps_per_call)[0], torch.stack(expected), atol=1e-5, rtol=0)


def test_attention_has_output_rows_and_source_order_columns():
    """--reverse on reversed words trains an identical network, so its attention columns must be exactly reversed."""

    def compute_attention(name, order, **options):
        pairs = [(source[::order], target) for source, target in make_toy_pairs(300)]
        train, valid = write_pairs(f"{name}.tsv", pairs[20:]), write_pairs(f"{name}-valid.tsv", pairs[:20])
        data = s2s_cli.preprocess(train, valid=valid, test="none", out=f"{name}-bin", **options)
        s2s_cli.train(data.path, out=name, attention="bilinear", steps=30, **TINY_OPTIONS | {"validations": 1})
        model = s2s_cli.load(name)
        (result,) = model.search(["abcd"[::order]], attention=True)
        weights = torch.tensor(result.outputs[0].attention)
        assert result.source_tokens == list("abcd"[::order])
        assert weights.shape == (len(result.outputs[0].tokens), 4)
        torch.testing.assert_close(weights.sum(1), torch.ones(len(weights)))
        return weights

    plain, mirrored = compute_attention("plain", 1), compute_attention("mirrored", -1, reverse=True)
    assert (plain - plain.flip(1)).abs().max() > 0.01  # symmetric weights would not reveal the order
    torch.testing.assert_close(mirrored, plain.flip(1))
