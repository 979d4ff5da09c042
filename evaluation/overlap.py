"""Word overlap with a reference, from 0 to 1. Each library is imported when first needed."""

import functools
import sys
import threading
import types
import unicodedata
from typing import Any

import regex

from evaluation.words import spaced, words

_DOTLESS_I, _DOTTED_CAPITAL_I = "\u0131", "\u0130"
# Such as the danda and the ideographic full stop, which sacreBLEU takes for part of a word.
_OTHER_SCRIPTS_PUNCTUATION = regex.compile(r"[\p{P}--[\x00-\xff\u2000-\u206f]]", regex.V1)


def rouge(kind: str, text: str, reference: str) -> float:
    """The F-measure of `rouge1`, `rouge2` or `rougeL` on stemmed words (Lin, 2004)."""
    if kind == "rougeL":
        return rouge_l(text, reference)
    text, reference = _in_one_case(text, reference)
    return float(_rouge_scorer(kind).score(reference, text)[kind].fmeasure)


def rouge_l(text: str, reference: str) -> float:
    """The same value as rouge-score's, without its quadratic table."""
    from rapidfuzz.distance import LCSseq

    ours, theirs = map(_StemmedWords.tokenize, _in_one_case(text, reference))
    if not (common := LCSseq.similarity(ours, theirs)):
        return 0.0
    precision, recall = common / len(ours), common / len(theirs)
    return 2 * precision * recall / (precision + recall)


def bleu(text: str, reference: str) -> float:
    """Smoothed sentence BLEU (Papineni et al., 2002), as sacreBLEU computes it. Case counts."""
    import sacrebleu

    text, reference = (_OTHER_SCRIPTS_PUNCTUATION.sub(" ", spaced(x)) for x in (text, reference))
    return min(1.0, sacrebleu.sentence_bleu(text, [reference]).score / 100)


def meteor(text: str, reference: str) -> float:
    """METEOR (Banerjee and Lavie, 2005) with exact and stemmed matches.

    Synonyms are left out: they need WordNet, which is a separate download on every node.
    """
    from nltk.translate.meteor_score import single_meteor_score

    ours, theirs = map(words, _in_one_case(text, reference))
    if ours and ours == theirs:  # NLTK's fragmentation penalty applies even to an exact match.
        return 1.0
    return single_meteor_score(theirs, ours, wordnet=_NoSynonyms())


def _in_one_case(*texts: str) -> list[str]:
    """Fold the texts' case. In Turkish, which either may reveal, `I` becomes the dotless i."""
    composed = [unicodedata.normalize("NFC", text) for text in texts]
    is_turkish = any(_DOTLESS_I in text or _DOTTED_CAPITAL_I in text for text in composed)
    return [text.replace("I", _DOTLESS_I) if is_turkish else text for text in composed]


class _NoSynonyms:
    def synsets(self, word: str) -> list[Any]:
        return []


class _StemmedWords:
    @staticmethod
    def tokenize(text: str) -> list[str]:
        return [_stem(word) if len(word) > 3 else word for word in words(text)]


@functools.lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    return _stemmer().stem(word)


@functools.cache
def _stemmer() -> Any:
    """NLTK imports scipy.stats if it can, which would cost each rank a second and 60 MB."""
    thread = threading.current_thread()

    def refuse_scipy(name: str, *_: object) -> None:
        if name.partition(".")[0] == "scipy" and threading.current_thread() is thread:
            raise ImportError(name)

    finder: Any = types.SimpleNamespace(find_spec=refuse_scipy)
    sys.meta_path = [finder, *sys.meta_path]  # New lists, since other threads may be importing.
    try:
        from nltk.stem.porter import PorterStemmer
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
    return PorterStemmer()


@functools.cache
def _rouge_scorer(kind: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=_StemmedWords())
