from fractions import Fraction

import pytest
from rouge_score.rouge_scorer import RougeScorer

from evaluation import overlap
from evaluation.answers import final_number
from mlxcluster.data.examples import SAMPLE
from tests.support.runs import lines


def test_rouge_l_equals_rouge_scores_own_on_english():
    oracle = RougeScorer(["rougeL"], use_stemmer=True)
    for row in lines(SAMPLE / "train.jsonl"):
        expected = oracle.score(row["completion"], row["prompt"])["rougeL"].fmeasure
        assert overlap.rouge_l(row["prompt"], row["completion"]) == pytest.approx(expected)


@pytest.mark.parametrize(("text", "reference"), [("кот спит", "кот ест"), ("猫睡", "猫吃")])
def test_rouge_l_reads_other_scripts(text, reference):
    assert overlap.rouge_l(text, reference) == 0.5


def test_bleu_by_hand():
    expected = (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    assert overlap.bleu("a b c d x", "a b c d e") == pytest.approx(expected)


def test_meteor_by_hand():
    # Three matches, one of them by stem, in one chunk. Precision is 1 and recall 3/4.
    expected = 0.75 / (0.9 + 0.1 * 0.75) * (1 - 0.5 * (1 / 3) ** 3)
    assert overlap.meteor("the cats sat", "the cat sat down") == pytest.approx(expected)


@pytest.mark.parametrize("measure", [overlap.rouge_l, overlap.bleu, overlap.meteor])
def test_an_empty_text_scores_zero(measure):
    assert measure("", "a reference") == 0


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("48/2 = 24\n#### 1,200", 1200),
        ("She pays $18.00.", 18),
        ("so x = -3", -3),
        ("a loss of -$5", -5),
        ("10-3", 3),
        ("1 1/2 cups", Fraction(3, 2)),
        (r"\boxed{\$70,\!000} in 1 day", 70000),
        (r"\boxed{1{,}200}", 1200),
        (r"\boxed{-\frac{3}{4}}", Fraction(-3, 4)),
        ("about 3/4 of it", Fraction(3, 4)),
        ("1,2,3", 3),
        (".5", Fraction(1, 2)),
        ("<answer>1</answer> no, <answer>2</answer> in 3 steps", 2),
        ("7 <answer>none</answer>", None),
        pytest.param("9" * 10_000, None, id="endless"),
    ],
)
def test_numbers_as_people_write_them(text, number):
    assert final_number(text) == number
