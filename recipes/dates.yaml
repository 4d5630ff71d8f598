description: Plain, peeky and attention decoders turn dates into ISO form
time: 2 min
generate: dates
options:
  reverse: true
  epochs: 2
grid:
  arch: [lstm, peeky-lstm, attn-lstm]
