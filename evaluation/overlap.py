"""Word overlap with a reference, from 0 to 1. Each library is imported when first needed."""

import functools
import re
from typing import Any

# As rouge-score splits English, but keeping the letters of other scripts, which it drops.
# Chinese and Japanese have no spaces, so each of their characters is a word.
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_CJK}]|[^\W_{_CJK}]+")


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def rouge(kind: str, text: str, reference: str) -> float:
    """The F-measure of `rouge1`, `rouge2` or `rougeL` on stemmed words (Lin, 2004)."""
    return float(_rouge_scorer(kind).score(reference, text)[kind].fmeasure)


def rouge_l(text: str, reference: str) -> float:
    return rouge("rougeL", text, reference)


def bleu(text: str, reference: str) -> float:
    """Smoothed sentence BLEU (Papineni et al., 2002), as sacreBLEU computes it."""
    import sacrebleu

    return min(1.0, sacrebleu.sentence_bleu(text, [reference]).score / 100)


def meteor(text: str, reference: str) -> float:
    """METEOR (Banerjee and Lavie, 2005) with exact and stemmed matches.

    Synonyms are left out: they need WordNet, which is a separate download on every node.
    """
    from nltk.translate.meteor_score import single_meteor_score

    return single_meteor_score(words(reference), words(text), wordnet=_NoSynonyms())


class _NoSynonyms:
    def synsets(self, word: str) -> list[Any]:
        return []


class _StemmedWords:
    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stemmer = PorterStemmer()

    def tokenize(self, text: str) -> list[str]:
        return [self._stemmer.stem(word) if len(word) > 3 else word for word in words(text)]


@functools.cache
def _rouge_scorer(kind: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=_StemmedWords())
