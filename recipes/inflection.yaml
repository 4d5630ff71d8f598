# SIGMORPHON-UniMorph 2022 and CoNLL-SIGMORPHON 2017. Their repositories specify no license.
description: Inflection from 700 and from 100 examples, compared with the shared tasks' results
time: 6 min
variants:
  - name: old-english
    input: inflection/ang_small.train
    valid: inflection/ang.dev
    test: inflection/ang.gold
    time-limit: 60s
    published: 54.2, the best of any system in 2022
  - name: hungarian
    input: inflection/hun_small.train
    valid: inflection/hun.dev
    test: inflection/hun.gold
    time-limit: 60s
    published: 65.0, the best of any system in 2022
  - name: korean
    input: inflection/kor_small.train
    valid: inflection/kor.dev
    test: inflection/kor.gold
    time-limit: 60s
    published: 50.5, the best of any system in 2022
  - name: turkish
    input: inflection/tur_small.train
    valid: inflection/tur.dev
    test: inflection/tur.gold
    time-limit: 60s
    published: 85.8, the best of any system in 2022
  - name: german
    input: inflection/german-train-low
    valid: inflection/german-dev
    test: inflection/german-uncovered-test
    time-limit: 30s
    published: 54.3, the rule-based baseline of 2017
  - name: spanish
    input: inflection/spanish-train-low
    valid: inflection/spanish-dev
    test: inflection/spanish-uncovered-test
    time-limit: 30s
downloads:
  - file: inflection/ang.dev
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/ang.dev
    sha256: b35ac99ed1ba5507121ae48a354b3dfe62b81557d2b03cbb4dfcb3a0b2535b2a
  - file: inflection/ang.gold
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/ang.gold
    sha256: 669a3372bd48ea0985ef8801d4ed2433b3cf1ef71e8a694b2a8a86b7a1f80e78
  - file: inflection/ang_small.train
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/ang_small.train
    sha256: dacf9f67dbddd8a387c070a417a733470734ecd164addf0eacf1fe6a25652b68
  - file: inflection/german-dev
    url: https://raw.githubusercontent.com/sigmorphon/conll2017/519bb1677a7c747b3863d37069ffd395062288d8/all/task1/german-dev
    sha256: fdcf14c88f046c2a42933a447c62482c562d76f1fc4f78981ff9b5476fa4ef9a
  - file: inflection/german-train-low
    url: https://raw.githubusercontent.com/sigmorphon/conll2017/519bb1677a7c747b3863d37069ffd395062288d8/all/task1/german-train-low
    sha256: 890965f64621ed96a501b7db68fc75573ecc98fd93212e68d85b016d4ceafb35
  - file: inflection/german-uncovered-test
    url: https://raw.githubusercontent.com/sigmorphon/conll2017/519bb1677a7c747b3863d37069ffd395062288d8/answers/task1/german-uncovered-test
    sha256: 86ab1032c6e45cdbeb6f786aece5360e0687d338eb065e2d5b3a47d4e6bcbd8f
  - file: inflection/hun.dev
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/hun.dev
    sha256: dbde0314902392750d288dfa49587024dca8a73b4e3e28e915bfe941312cacc8
  - file: inflection/hun.gold
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/hun.gold
    sha256: 7d08ba7c2029c3af2ffcdef069b87ff9c57f0fde64485fa5b16a56e6aec2dff1
  - file: inflection/hun_small.train
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/hun_small.train
    sha256: 97df77b29f5fcf7bc63fed15f1dd5c0e9b4b5c50b4531caa533f0043ab802a54
  - file: inflection/kor.dev
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/kor.dev
    sha256: 9e77917a10d7289aa91e1696064a27f88e5cda6f138e5b20e2893603cb0cd1b6
  - file: inflection/kor.gold
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/kor.gold
    sha256: a0d4bfaf0070fd2a38b1f72873c85197617038fccbb0f95aa340ef9671268cba
  - file: inflection/kor_small.train
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/kor_small.train
    sha256: abc50b95363f205d394fdeacdb4fb84972c1402edb97c2db462029f4c62eccd3
  - file: inflection/spanish-dev
    url: https://raw.githubusercontent.com/sigmorphon/conll2017/519bb1677a7c747b3863d37069ffd395062288d8/all/task1/spanish-dev
    sha256: cc753aee03574022f43ac6218ae83cf88420aeb3c5070a6a9fd5529f1f643b77
  - file: inflection/spanish-train-low
    url: https://raw.githubusercontent.com/sigmorphon/conll2017/519bb1677a7c747b3863d37069ffd395062288d8/all/task1/spanish-train-low
    sha256: 3a89b6ec3e6a8d831bad15b87ca1f17f7b3900463b84e265d84930d18b378248
  - file: inflection/spanish-uncovered-test
    url: https://raw.githubusercontent.com/sigmorphon/conll2017/519bb1677a7c747b3863d37069ffd395062288d8/answers/task1/spanish-uncovered-test
    sha256: e9879722bfed37bd3dc7e8b7da66f08012ab7ecf6b6615c4a61be5e26f3cc376
  - file: inflection/tur.dev
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/tur.dev
    sha256: 527d484b781a5b10f4e6bed2f9397e4c80b11b1c259650a36cd78c8b1706fc5e
  - file: inflection/tur.gold
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/tur.gold
    sha256: 483f6ae92b808827734ead5be07369bdf00e679d65b4f3b6c05935db9f9166c2
  - file: inflection/tur_small.train
    url: https://raw.githubusercontent.com/sigmorphon/2022InflectionST/e96ceb622317930741913ecf3c31604a00aa44a6/part1/development_languages/tur_small.train
    sha256: a0c5d9b56dcf5cbf58ae8f25f7a53cde027c1220392b6918180f013b3b62ec35
