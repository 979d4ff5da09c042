# ruff: noqa: RUF001
import subprocess
import sys
import tracemalloc
import unicodedata
from fractions import Fraction
from functools import partial

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from evaluation import overlap
from evaluation.answers import final_number, is_numeric_answer
from evaluation.words import count_words
from mlxcluster.data.dataset import SAMPLE
from tests.support.runs import lines

CASELESS = [partial(overlap.rouge, "rouge1"), overlap.rouge_l, overlap.meteor]
MEASURES = [*CASELESS, overlap.bleu]


def test_english_scores_are_rouge_scores_and_sacrebleus():
    oracle = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    pairs = [(row["prompt"], row["completion"]) for row in lines(SAMPLE / "train.jsonl")]
    typeset = "It’s my_Xbox™ — “½ off”… 20m² for £3.50 ❤️"
    pairs.append((typeset, 'It is my Xbox, "1/2 off"... 20m for £3.50'))
    for text, reference in pairs:
        for kind, expected in oracle.score(reference, text).items():
            assert overlap.rouge(kind, text, reference) == expected.fmeasure
        expected = sacrebleu.sentence_bleu(text, [reference]).score / 100
        assert overlap.bleu(text, reference) == expected


@pytest.mark.parametrize(
    ("text", "unrelated"),
    [
        ("काला माल।", "कील मिली।"),
        ("কাল মাল", "কিল মিল"),
        ("பால் கால்", "பல் கல்"),
        ("كَتَبَ عَلِمَ", "كُتُب عَلَم"),
        ("סֵפֶר דָּבָר", "סַפָּר דֶּבֶר"),
        ("kır sık", "kir sok"),
        ("แมวนอนบนเสื่อ", "วันนี้ฝนตกหนักมาก"),
        ("ຂ້ອຍມັກກິນເຂົ້າ", "ມື້ນີ້ຝົນຕົກ"),
        ("ខ្ញុំចូលចិត្តញ៉ាំបាយ", "ថ្ងៃនេះភ្លៀងខ្លាំង"),
        ("ကျွန်တော်ထမင်းစားတယ်", "မနက်ဖြန်မိုးရွာမည်"),
        ("猫在睡觉。", "今天下雨。"),
        ("𠮷𠀋𡈽", "𠂉𠂢𠂤"),
        ("コーヒーを飲む。", "コンピューターが壊れた。"),
        ("고양이가 잔다", "오늘 비가 온다"),
    ],
)
def test_in_every_script_the_same_text_scores_1_and_another_0(text, unrelated):
    for measure in MEASURES:
        assert measure(text, text) == pytest.approx(1)
        assert measure(text, unrelated) == 0


@pytest.mark.parametrize(
    ("text", "respelled"),
    [
        *((x, unicodedata.normalize("NFD", x)) for x in ("Tiếng Việt", "고양이", "がぎ", "İz")),
        ("می\u200cخواهم", "میخواهم"),
        ("क्\u200dषमा", "क्षमा"),
        ("Zucker\u00adrübe", "Zuckerrübe"),
        ("كتـــاب", "كتاب"),
        ("ｺｰﾋｰとﾊﾟﾝ", "コーヒーとパン"),
        ("ＧＰＵ２枚", "GPU2枚"),
        ("葛\U000e0100城", "葛城"),
        ("แมว\u200bดื่ม\u200bน้ำ", "แมวดื่มน้ำ"),
    ],
)
def test_how_a_word_is_encoded_makes_no_difference(text, respelled):
    for measure in MEASURES:
        assert measure(text, respelled) == pytest.approx(1)


@pytest.mark.parametrize(
    ("upper", "lower"),
    [("İSTANBUL", "istanbul"), ("KIZ IŞIK", "kız ışık"), ("STRASSE", "Straße"), ("ΟΔΟΣ", "οδος")],
)
def test_case_makes_no_difference(upper, lower):
    assert [measure(upper, lower) for measure in CASELESS] == [1, 1, 1]


def test_bleu_of_chinese_is_sacrebleus_with_its_chinese_tokenizer():
    text, reference = "猫在 GPU 上睡觉", "小猫在 GPU 上吃饭"
    expected = sacrebleu.sentence_bleu(text, [reference], tokenize="zh").score / 100
    assert overlap.bleu(text, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "count"),
    [("I don't re-read it.", 4), ("काला माल", 2), ("猫在睡觉。", 4), ("แมวนอนบนเสื่อ", 4), ("", 0)],
)
def test_counting_words(text, count):
    assert count_words(text) == count


def test_rouge_l_of_long_texts_needs_no_table_of_all_pairs():
    reference = [str(i % 1000) for i in range(20_000)]
    overlap.rouge_l("imports done", "imports done")
    tracemalloc.start()
    score = overlap.rouge_l(" ".join(reference[::2]), " ".join(reference))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score == pytest.approx(2 / 3)
    assert peak_bytes < 20e6


@pytest.mark.parametrize(
    ("text", "reference"),
    [("кот спит", "кот ест"), ("猫睡", "猫吃"), ("𠮷𠀋", "𠮷𡈽"), ("แมวนอน", "แมวกิน")],
)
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
        ("₹1,20,000", 120000),
        (r"\boxed{1\frac{1}{2}}", Fraction(3, 2)),
        ("उत्तर १८ है", 18),
        ("#### ١٬٢٠٠٫٥", 1200.5),
        ("答案是－１８。", -18),
        (".5", Fraction(1, 2)),
        ("<answer>1</answer> no, <answer>2</answer> in 3 steps", 2),
        ("7 <answer>none</answer>", None),
        pytest.param("9" * 10_000, None, id="endless"),
    ],
)
def test_numbers_as_people_write_them(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    "text",
    [
        "#### 18\nThat took 2 steps.",
        "9 * 2 #### 18 dollars in 2 days",
        "#### 18. That took 2 steps.\nAnd 3 lines.",
        "#### 18\r\n\r\n#### Step 2\r\nCheck 9 of them.",
        "#### **$18**\n2 days",
        "####\n18\nin 2 days",
        "#### Answer: 18\nin 2 days",
        "#### 17\nNo.\n#### 18",
        "#### Step 2\n9 * 2 = 18",
        "#### 1. Count\n9 eggs\n#### 2) Multiply\nShe makes 18.",
        "She makes 18.\n#### Step 3",
        "<answer>18 dollars in 2 days</answer>",
        "<answer>\nShe makes $18 in 2 days.\n</answer>",
        "<answer>18 dollars in 2 days",
        "<answer>9 + 9 = 18</answer>",
        "<answer>9 eggs + 9 eggs = 18 eggs in 2 days</answer>",
        "<answer>16 - 7 = 9. Then 9 * 2 = 18.</answer>",
        "<answer>18 = 9 * 2</answer>",
        "<answer>18 (as 20 - 18 = 2)</answer>",
        "<answer>18, since 20 - 18 = 2</answer>",
        r"<answer>In 2 days, \boxed{18}</answer>",
        r"<answer>18</answer> as \boxed{9} is half",
        r"\boxed{9} eggs" "\n#### 18",
        r"\boxed{18 \text{ dollars in 2 days}}",
        r"\boxed{x = 18} in 2 days",
        r"\boxed{18^\circ}",
        "<think><answer>5</answer> #### 6</think> It is 18.",
        r"\boxed{5}, or not.</think> It is 18.",
        "<think>9 * 2 <answer>18</answer>",
    ],
)
def test_the_marked_number_counts(text):
    assert final_number(text) == 18


@pytest.mark.parametrize(
    "text",
    [
        "<answer>17 or 18</answer>",
        "<answer>18 dollars, or maybe 19</answer>",
        "<answer>x = 17 or x = 18</answer>",
        "<answer>17, 18, 19</answer>",
        "<answer>17\n18\n19</answer>",
        "#### 17 18 19",
        r"\boxed{17-19}",
        r"\boxed{3 + 4}",
        r"\boxed{2\sqrt{3}}",
        r"\boxed{\frac{1}{\sqrt{2}}}",
        r"<think>Perhaps \boxed{18}, but",
    ],
)
def test_guesses_and_unfinished_work_are_no_answer(text):
    assert final_number(text) is None


@pytest.mark.parametrize(
    ("reference", "is_numeric"),
    [
        (" 18\n", True),
        ("-$1,200.50", True),
        ("25%", True),
        ("3/4", True),
        ("१८", True),
        ("9 * 2 = <<9*2=18>>18\n#### 18\n", True),
        ("She makes 9 * 2. #### 18 dollars", True),
        ("<think>9 * 2</think><answer>18</answer>", True),
        ("So $\\boxed{18}$.\nDone.", True),
        ("", False),
        ("We open at 9 and close at 17.", False),
        ("30 days", False),
        ("2024-01-15", False),
        ("1.2.3", False),
        ("#### 1. Introduction", False),
        ("#### 1. Introduction\nIt costs 18", False),
        ("Text.\n#### 2024 Outlook", False),
        ("#### 2024\nA good year.", False),
        ("#### Step 2", False),
        ("<answer>Paris has 2 airports</answer>", False),
        ("<answer>3rd of May</answer>", False),
        (r"\boxed{2x + 1}", False),
        (r"\boxed{(1, 2)}", False),
    ],
)
def test_which_references_are_numeric_answers(reference, is_numeric):
    assert is_numeric_answer(reference) is is_numeric


def test_the_rouge_l_reward_does_not_load_scipy_and_leaves_it_importable():
    code = (
        "import sys; from evaluation.overlap import rouge_l\n"
        "print(rouge_l('running dogs', 'runs dog'), 'scipy' in sys.modules)\n"
        "import scipy"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0 False\n"
