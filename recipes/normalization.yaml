# The Gender and Work project's Swedish, in the splits of Bollmann 2019. For research.
description: Old Swedish spelling to modern, a sentence at a time
time: 2 min
options:
  input: spelling/swedish-gaw.train.txt
  valid: spelling/swedish-gaw.dev.txt
  test: spelling/swedish-gaw.test.txt
  sentences: true
  max-length: 2048  # these sentences average 52 words
  time-limit: 60s
variants:
  - {name: swedish}
downloads:
  - file: spelling/swedish-gaw.dev.txt
    url: https://raw.githubusercontent.com/coastalcph/histnorm/0eac17927d3a3fa5cc4e2472d57f3acca41c6655/datasets/historical/swedish/swedish-gaw.dev.txt
    sha256: 59bc7db7bd3ee2a5e765ede19c9a0bae4bd2f471f2dca0196b3a2af87c8e31d8
  - file: spelling/swedish-gaw.test.txt
    url: https://raw.githubusercontent.com/coastalcph/histnorm/0eac17927d3a3fa5cc4e2472d57f3acca41c6655/datasets/historical/swedish/swedish-gaw.test.txt
    sha256: afd5391121929b8a9a6eeac7e4cd5197c25dfcfb2712bc06743aeb04fdeed80e
  - file: spelling/swedish-gaw.train.txt
    url: https://raw.githubusercontent.com/coastalcph/histnorm/0eac17927d3a3fa5cc4e2472d57f3acca41c6655/datasets/historical/swedish/swedish-gaw.train.txt
    sha256: 3c48768af23c6e49a45973436a407dc6f23ec73c5e3869ad33d7b8cdf78b78c0
