"""The vocabulary of column names: roles, languages, ids and metadata."""

import re
import unicodedata


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SOURCE = _parse_words("source src input question prompt original word grapheme graphemes 원문 입력 질문 단어")
TARGET = _parse_words(
    "target tgt trg output answer response translation reference pronunciation phoneme phonemes ipa "
    "transliteration normalized normalised 번역문 번역 출력 답변 정답 발음 뜻"
)
# Words that give two columns a direction, but are too common to prove a header. EARLIER and LATER are the weaker.
UNCORRECTED = _parse_words(
    "raw noisy noised noise dirty messy wrong incorrect bad error errors erroneous mistake typo typos misspelled "
    "misspelt misspelling misspellings corrupt corrupted garbled broken ocr asr ungrammatical uncorrected unclean "
    "unnormalized unnormalised nonstandard before falsch fehler vorher faux erreur avant incorrecto antes errado "
    "오류 오타 수정전 교정전 错误 誤"
)
CORRECTED = _parse_words(
    "clean cleaned correct corrected correction corrections right good fixed fix gold truth expected canonical "
    "standard standardized standardised norm normalized normalised normalization grammatical proper edited revised "
    "after richtig korrekt korrektur nachher corrigé après correcto después correto 교정 수정후 교정후 正确 正"
)
EARLIER = _parse_words(
    "old orig historical from article document quelle eingabe frage entrée origen entrada 原文 输入 入力"
)
LATER = _parse_words(
    "new modern to summary translated result ziel ausgabe antwort übersetzung cible sortie traduction destino salida "
    "traducción перевод 译文 譯文 訳文 输出 出力"
)
INSTRUCTION = _parse_words("instruction instructions context system 지시 지시문")  # part of what the model should read
# The columns of instruction and chat data, by their whole names.
PROMPT = _parse_words("instruction instructions 지시 지시문") | {"system prompt", "system message"}
INPUT = _parse_words("input context question prompt query 입력")
ANSWER = _parse_words("output response answer completion target 출력 답변")
USER, ASSISTANT = _parse_words("user human"), _parse_words("assistant")
ID = _parse_words("id ids sid uid uuid guid idx index number num no nr row line key unnamed 번호 순번 연번 아이디")
METADATA = _parse_words(
    "note notes comment comments remark remarks category domain license attribution author date url split score "
    "pos tag tags class 비고 분류 출처 품사"
)
_GENERIC_NAMES = METADATA | _parse_words("text sentence label lang language meaning q a user assistant 문장")
_LANGUAGES = _parse_words(
    "afrikaans albanian amharic arabic armenian azerbaijani basque belarusian bengali bulgarian burmese cantonese "
    "catalan chinese croatian czech danish dutch english esperanto estonian filipino finnish french galician "
    "georgian german greek gujarati hausa hebrew hindi hungarian icelandic igbo indonesian irish italian japanese "
    "javanese jejueo kannada kazakh khmer kinyarwanda korean kurdish kyrgyz lao latin latvian lithuanian luganda "
    "macedonian malagasy malay malayalam maltese mandarin maori marathi mongolian nepali norwegian pashto persian "
    "polish portuguese punjabi quechua romanian russian sanskrit serbian sinhala slovak slovenian somali spanish "
    "swahili swedish tagalog tamil telugu thai tibetan tigrinya turkish twi ukrainian urdu uyghur uzbek vietnamese "
    "welsh wolof xhosa yoruba zulu"
)
_OTHER_LANGUAGE_NAMES = {
    "chinese": "중국어 中文",
    "english": "englisch anglais inglés 영어 영문 英語 英文",
    "french": "français 프랑스어",
    "german": "deutsch 독일어",
    "italian": "italiano",
    "japanese": "일본어 日本語",
    "korean": "한국어 한글 국문",
    "portuguese": "português",
    "russian": "русский",
    "spanish": "español 스페인어",
    "vietnamese": "베트남어",
}
_ENGLISH_NAMES = {
    name: english for english, translations in _OTHER_LANGUAGE_NAMES.items() for name in translations.split()
}
_LANGUAGE_BY_CODE = {
    code: language
    for language, *codes in (
        entry.split(":")
        for entry in _parse_words(
            "arabic:ar:ara bengali:bn:ben bulgarian:bg:bul catalan:ca:cat chinese:zh:cn:zho:chi:cmn croatian:hr:hrv "
            "czech:cs:ces:cze danish:da:dan dutch:nl:nld:dut english:en:eng estonian:et:est finnish:fi:fin "
            "french:fr:fra:fre german:de:deu:ger greek:el:ell hebrew:he:heb hindi:hi:hin hungarian:hu:hun "
            "icelandic:is:isl indonesian:id:ind italian:it:ita japanese:ja:jp:jpn korean:ko:kr:kor latvian:lv:lav "
            "lithuanian:lt:lit norwegian:no:nb:nor persian:fa:fas polish:pl:pol portuguese:pt:por romanian:ro:ron "
            "russian:ru:rus serbian:sr:srp slovak:sk:slk slovenian:sl:slv spanish:es:spa swahili:sw:swa:swh "
            "swedish:sv:swe tamil:ta:tam thai:th:tha turkish:tr:tur ukrainian:uk:ukr urdu:ur:urd vietnamese:vi:vie"
        )
    )
    for code in codes
}
_CODES = set(_LANGUAGE_BY_CODE) | _parse_words(
    "af am az be bo br bs cy eo eu ga gd gl gu ha hy ig jv ka kk km kn ku ky la lg lo mg mi mk ml mn mr ms mt my ne "
    "nn pa ps qu rw sa si so sq te tg ti tk tl tt tw ug uz wo xh yi yo zu afr amh epo eus gle hau ibo jje kat kaz khm "
    "kin lat lug mar mon msa nep som tel tgl uzb wol xho yor yue zul"
)
_NAMES = SOURCE | TARGET | ID | _GENERIC_NAMES | _LANGUAGES | set(_ENGLISH_NAMES)
# Codes and names that are also among the commonest words of some language, so that `no,ne` may be a pair.
_COMMON_WORDS = _parse_words(
    "a am be ben cat da el es et eu fin ha he hi hun is it ja ka la mi mar mon my ne no nor pa por sa si so som ta te "
    "tu ur vi wo yo zu"
)
# Words that often head a column, but are too ordinary to prove a header.
_DIRECTION_WORDS = UNCORRECTED | CORRECTED | EARLIER | LATER
_WEAK_NAMES = (INSTRUCTION | _DIRECTION_WORDS) | _parse_words(
    "foo bar baz left first second spelling lemma form inflected singular plural "
    "title headline term definition gloss phrase phones transcription written spoken formal informal simple "
    "complex native roman romanized front back from to in out x y lhs rhs col column field value name query "
    "completion reply foreign words sentences texts inputs outputs sources targets translations "
    "wort begriff übersetzung bedeutung quelle ziel eingabe ausgabe frage antwort satz mot terme traduction cible "
    "entrée sortie réponse texte palabra traducción origen destino entrada salida pregunta respuesta texto frase "
    "palavra tradução parola traduzione woord vertaling słowo tłumaczenie slovo překlad ord översättning kelime "
    "çeviri слово перевод текст оригинал вопрос ответ 原文 译文 譯文 訳文 翻译 翻訳 単語 单词 意味 "
    "输入 输出 入力 出力 의미"
)


def normalize_name(name: str) -> str:
    """Normalize the case, spacing and Unicode form of `name`."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(name.replace("_", " ").replace("-", " ").split())


def split_name(name: str) -> list[str]:
    """Return the words of `name`, without digits and punctuation."""
    return re.findall(r"[^\W\d_]+", normalize_name(name))


def find_named_columns(name: str, header: list[str]) -> list[int]:
    """Return the indices of `name` in `header`. `ko` also matches `translation.ko` and `ko-KR`."""
    requested = normalize_name(name)
    exact = [n for n, cell in enumerate(header) if normalize_name(cell) == requested]
    nested = [n for n, cell in enumerate(header) if normalize_name(_get_last_key(cell)) == requested]
    return exact or nested or [n for n, cell in enumerate(header) if _get_base_language(cell) == requested != ""]


def has_name(name: str, words: frozenset[str]) -> bool:
    return normalize_name(_get_last_key(name)) in words


def _get_base_language(name: str) -> str:
    """Return `pt` for `pt-BR` and `zh` for `zh-Hant-TW`, or "" if `name` is not such a code."""
    code = re.fullmatch(r"([a-z]{2,3})(?:[-_](?:[a-z]{4}|\d{3}|[a-z]{2})){1,2}", _get_last_key(name).strip().lower())
    return code[1] if code and code[1] in _CODES and not is_attribute_name(name) else ""


def _get_last_key(name: str) -> str:
    return name.rpartition(".")[2]


def is_column_name(cell: str) -> bool:
    """Return True for `Korean`, `source_text` and `ko-KR`, and False for `to be` and `English.`."""
    if regional := re.fullmatch(r"([a-z]{2,3})[-_][a-z]{2,4}", cell.lower()):
        return regional[1] in _CODES or regional[1] in _NAMES
    words = split_name(cell)
    if not words or cell.endswith((".", "!", "?")):
        return False
    if not all(word in _NAMES or word in _CODES for word in words):
        return False
    # Several short words, such as `it is`, are more likely a phrase than a row of language codes.
    return len(words) == 1 or "id" in words or any(len(word) > 2 and word in _NAMES for word in words)


def is_possible_name(cell: str) -> bool:
    return is_column_name(cell) or any(
        word in _WEAK_NAMES or (len(word) > 2 and word in _NAMES) for word in split_name(cell)
    )


def is_common_word(cell: str) -> bool:
    return normalize_name(cell) in _COMMON_WORDS


def get_canonical_name(cell: str) -> str:
    """Return one name for translations such as `word` and `단어`, which form a pair and not a header."""
    name = normalize_name(cell)
    if name in SOURCE:
        return "source"
    if name in TARGET:
        return "target"
    return _ENGLISH_NAMES.get(name, name)


def normalize_language(word: str) -> str:
    """Return `german` for `de`, `deu` and `deutsch`, and any other word unchanged."""
    return _LANGUAGE_BY_CODE.get(word) or _ENGLISH_NAMES.get(word, word)


def has_role(name: str, role: frozenset[str]) -> bool:
    """Return whether `name` has a word of `role`. `source_text` has the role SOURCE; `source_id` does not."""
    key = _get_last_key(name)
    return not role.isdisjoint(split_name(key)) and not is_attribute_name(key)


def is_side_name(name: str) -> bool:
    """Return whether `name` denotes a side of the pairs, by role or by language."""
    return has_role(name, SOURCE | TARGET | INSTRUCTION | _LANGUAGES | set(_ENGLISH_NAMES)) or is_language_code(name)


def is_language_code(name: str) -> bool:
    return (normalize_name(_get_last_key(name)) in _CODES or bool(_get_base_language(name))) and not is_id_name(name)


def is_attribute_name(name: str) -> bool:
    """Return True for names such as `source_id` and `target_lang`."""
    return any(word in ID or word in METADATA or word in ("lang", "language") for word in split_name(name))


def is_metadata_name(name: str) -> bool:
    """Return True for names such as `notes` and `target_lang`."""
    words = split_name(_get_last_key(name))
    if len(words) > 1 and words[-1] == "lang":
        return True
    return len(words) == 1 and words[0] in METADATA


def is_id_name(name: str) -> bool:
    words = split_name(name)
    if not words:
        return name.strip() == "#"
    return set(words) <= ID or words[-1] == "id"
