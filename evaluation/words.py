"""The words of a text in any script, split as rouge-score splits English."""

import unicodedata

import regex

_LETTER = r"[\p{L}\p{Nd}\p{Nl}]"
_MARK = r"[\p{Mn}\p{Mc}]"
# These scripts have no spaces. A Chinese character has a meaning of its own, so it counts as a
# word, as in sacreBLEU. Letters of Thai, Lao, Khmer, Myanmar and kana do not, and any two texts
# share most of them.
_SOUTHEAST_ASIAN = r"\p{Line_Break=Complex_Context}"
_BY_DICTIONARY = rf"[[{_SOUTHEAST_ASIAN}\p{{Hiragana}}\p{{Katakana}}ー]&&\p{{L}}]"
_BY_CHARACTER = r"[[\p{Han}\p{Line_Break=Ideographic}]&&[\p{L}\p{Nl}]]"
_UNSPACED = regex.compile(
    rf"(?P<phrase>(?:{_BY_DICTIONARY}{_MARK}*)+)|{_BY_CHARACTER}{_MARK}*", regex.V1
)
_WORD = regex.compile(rf"{_LETTER}[{_LETTER}{_MARK}]*", regex.V1)
# Joiners, soft hyphens, direction marks and Arabic's tatweel only change how a word is drawn.
_TYPOGRAPHY = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u0640]")
# NFKC would also spell out symbols such as ™ and ½, and take apart a vowel of Thai and Lao.
_COMPATIBLE = regex.compile(rf"[[{_LETTER}{_MARK}]--{_SOUTHEAST_ASIAN}]+", regex.V1)
_ZERO_WIDTH_SPACE = "\u200b"
_DOTTED_CAPITAL_I = "\u0130"


def words(text: str) -> list[str]:
    """The words, without case or punctuation. A combining mark belongs to its word."""
    return _WORD.findall(spaced(text).replace(_DOTTED_CAPITAL_I, "i").casefold())


def count_words(text: str) -> int:
    """As `wc -w` counts, so that "don't" is one word, but also where a script has no spaces."""
    return sum(len(words(piece)) if _UNSPACED.search(piece) else 1 for piece in text.split())


def spaced(text: str) -> str:
    """The text normalized, with spaces around the words of scripts that use none."""
    text = _TYPOGRAPHY.sub("", text.replace(_ZERO_WIDTH_SPACE, " "))
    text = _COMPATIBLE.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    return _UNSPACED.sub(_segment, unicodedata.normalize("NFC", text))


def _segment(run: regex.Match[str]) -> str:
    from icu4py.breakers import WordBreaker

    found = WordBreaker(run[0], "und") if run["phrase"] else [run[0]]
    return f" {' '.join(found)} "
