# The Penn Treebank, in Mikolov's preparation.
description: The ptb recipe with two layers of 650 units, for a GPU
time: hours
options:
  input: ptb
  lm: true
  arch: lstm-lm
  layers: 2
  hidden: 650
  embedding: 650
  dropout: 0.5
  embedding-dropout: 0.5
  batch-size: 20
  lr: 0.002
  epochs: 40
downloads: ptb
