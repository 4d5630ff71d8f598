"""A GRU decoder that sees only the sum of the source's token-and-position embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from s2s_cli.plugin import AUTO, Architecture, Batch, Head, Memory, Model, State, Vocabulary, option, per_hypothesis


@dataclass(frozen=True)
class BagConfig:
    hidden: int = option(AUTO, "Width; picked from the data by default.", 1)
    positions: int = option(16, "Source positions that are told apart.", 1)


class BagGRU(Model):
    def __init__(self, config: BagConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        size = config.hidden
        self.source = nn.Embedding(vocabulary.source, size)
        self.position = nn.Embedding(config.positions, size)
        self.target = nn.Embedding(vocabulary.target, size)
        self.rnn = nn.GRU(2 * size, size, batch_first=True)
        self.head = Head(size, vocabulary.target)

    def start(self, source: Batch) -> tuple[Memory, State]:
        places = torch.arange(source.tokens.shape[1], device=source.tokens.device)
        words = self.source(source.tokens) * self.position(places.clamp(max=self.position.num_embeddings - 1))
        bag = words.masked_fill(source.padding[..., None], 0).sum(1) / 4  # [N, H]
        return {"bag": bag}, {"h": bag.tanh()}

    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        bag = per_hypothesis(memory["bag"], len(tokens))[:, None].expand(-1, tokens.shape[1], -1)  # [B, T, H]
        features, last = self.rnn(torch.cat([bag, self.target(tokens)], -1), state["h"][None])
        return features, {"h": last[0]}


ARCHITECTURE = Architecture("bag-gru", "GRU over a bag of embeddings", BagGRU, BagConfig, preset={"lr": 0.01})
