# SIGMORPHON 2021 task 1, from Wiktionary. CC BY-SA 3.0.
description: Pronunciation of Korean, French and Hungarian words
time: 10 min
options: {time-limit: 3m}
variants:
  - {name: korean, input: g2p/kor_train.tsv, valid: g2p/kor_dev.tsv, test: g2p/kor_test.tsv}
  - {name: french, input: g2p/fre_train.tsv, valid: g2p/fre_dev.tsv, test: g2p/fre_test.tsv}
  - {name: hungarian, input: g2p/hun_train.tsv, valid: g2p/hun_dev.tsv, test: g2p/hun_test.tsv}
downloads:
  - file: g2p/fre_dev.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/fre_dev.tsv
    sha256: 3b42f14f318367dd94faa6d59e8fafabd845a3998800b6ce71a7c67e999490da
  - file: g2p/fre_test.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/fre_test.tsv
    sha256: 6202c2b7b8d5fbd76a4d40373f9564a9946671dab617438b534bd47c64071c92
  - file: g2p/fre_train.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/fre_train.tsv
    sha256: e9de4f5125d2478e50506c5ed278f69d5fb17d8d213f99f845305c24e28a55c2
  - file: g2p/hun_dev.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/hun_dev.tsv
    sha256: a2892c27cf6d3075aacdd195c02bf34f8b509bcc08bb230b758d7978a7d920d0
  - file: g2p/hun_test.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/hun_test.tsv
    sha256: e9ec4ba9c89808864e6518e529e21cda6fe51287ad7a5a1fc23668cc64f31159
  - file: g2p/hun_train.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/hun_train.tsv
    sha256: cd6bea5ae552bc73a63abf459af5f41d27c1c276b4a15de49f1fffd23ee4d363
  - file: g2p/kor_dev.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/kor_dev.tsv
    sha256: b1d22601f9b485f9b693dd82d832cb18695edb8a6a6ec6353d16ad729409b839
  - file: g2p/kor_test.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/kor_test.tsv
    sha256: 341c4691b635f300822f89334d774023702eb64bf3d827562da25862de699ff2
  - file: g2p/kor_train.tsv
    url: https://raw.githubusercontent.com/sigmorphon/2021-task1/821bcdece5a47820872215969f275004b0abe80c/data/medium/kor_train.tsv
    sha256: 0623be3d687864b534043585e50b1ac238b7d5564f1e7450b40be3df7329ff7c
