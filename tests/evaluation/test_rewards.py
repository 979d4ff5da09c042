import sys
import textwrap

import pytest

from evaluation.rewards import Completion, Lengths, RewardError, load_reward, split_spec, total
from mlxcluster.data import Example
from mlxcluster.data.rows import Row
from mlxcluster.errors import InputError

ROW = Row("posts.csv, line 7", {"prompt": "Why?", "topic": "cats"})
EXAMPLE = Example.of("Why?", "So #### 1,200", ROW)
GROUP = [Completion([1, 2, 3], "one", False), Completion([4] * 12, "two", True)]
EIGHT = Lengths(lambda text: len(text.split()), 8)


@pytest.fixture
def own(tmp_path):
    def load(source, name="f"):
        (tmp_path / "my rewards.py").write_text(textwrap.dedent(source))
        return load_reward(f"{tmp_path / 'my rewards.py'}:{name}", EIGHT, list(ROW.values))

    return load


def score(name, text, example=EXAMPLE):
    return load_reward(name, EIGHT, []).score(example, [Completion([0], text, False)])[0]


def test_length_is_the_relative_distance_from_the_target():
    assert load_reward("length", EIGHT, []).score(EXAMPLE, GROUP) == [-5 / 8, -4 / 8]


@pytest.mark.parametrize(
    ("text", "correct", "tags"),
    [
        ("<think>3 x 400</think>\n<answer>$1200.00</answer>", 1, 1),
        ("<think>1200?</think><answer>12</answer>", 0, 1),
        ("<answer>1200</answer> or 5", 1, 0.25),
        ("<answer>1200</answer><think>x</think>", 1, 0.5),
        ("It is 1,200.", 1, 0),
        ("no idea", 0, 0),
    ],
)
def test_the_gsm8k_rewards(text, correct, tags):
    assert (score("correct", text), score("format", text)) == (correct, tags)


def test_the_format_reward_counts_the_tag_that_the_template_opened():
    text = "3 x 400</think><answer>1200</answer>"
    completions = [Completion([0], text, False, opening) for opening in ("<think>", "")]
    assert load_reward("format", EIGHT, []).score(EXAMPLE, completions) == [1, 3 / 8]


POST = (
    "My neighbour keeps parking in my spot although I have asked him twice to stop, and the "
    "landlord says that it is not her problem. I work nights and cannot find another place."
)
SUMMARY = "Neighbour keeps taking my parking spot and the landlord will not help"


def overlap_of(text, target=None, reference=SUMMARY):
    """A token is a word here."""
    lengths = Lengths(lambda words: len(words.split()), target)
    completion = Completion([0] * (len(text.split()) + 1), text, False)
    example = Example.of(POST, reference, ROW)
    return load_reward("overlap", lengths, []).score(example, [completion])[0]


@pytest.mark.parametrize("target", [None, 4, 13, 15, 25, 64, 200])
def test_the_reference_comes_first_and_junk_last_whatever_the_target(target):
    words = SUMMARY.split()
    padded = [" ".join((words * 20)[:count]) for count in (13, 14, 24, 63, 199)]
    partial = [*padded, POST, "Neighbour keeps taking my spot"]
    junk = ["banana " * count for count in (3, 12, 24, 63)] + ["", "! " * 12]
    best = overlap_of(SUMMARY, target)
    assert all(0 < overlap_of(text, target) < best for text in partial)
    assert all(overlap_of(text, target) <= 0 for text in junk)
    assert overlap_of("banana " * 300, target) < overlap_of("banana " * 12, target)
    assert all(overlap_of(SUMMARY + " !" * count, target) <= best for count in (2, 12, 51))


def test_length_is_each_references_own_unless_a_target_is_given():
    assert overlap_of(SUMMARY) == 1
    assert overlap_of(SUMMARY + " !" * 13) == pytest.approx(0.75)
    reward = load_reward("length", Lengths(lambda text: len(text.split())), [])
    assert reward.score(Example.of("?", "a b c d e", ROW), GROUP) == [-3 / 6, -6 / 6]
    assert reward.score(Example.of("?", None, ROW), GROUP) == [-61 / 64, -52 / 64]


def test_reasoning_is_not_compared_with_the_reference():
    assert overlap_of(f"<think>{POST}</think>{SUMMARY}") == 1
    assert overlap_of(f"<think>{SUMMARY}") == overlap_of("") < 0
    assert overlap_of("\N{THUMBS UP SIGN}", reference="\N{THUMBS UP SIGN}") == 1


def test_a_row_without_a_reference_gets_no_overlap_reward():
    assert score("rouge_l", "text", Example.of("Why?", None, ROW)) is None


def test_rewards_are_weighted_and_none_does_not_apply():
    rewards = [load_reward(spec, EIGHT, []) for spec in ("length:2", "ROUGE-L:-0.5")]
    assert [total(rewards, s) for s in ([1, 4], [None, 4], [None, None])] == [0, -2, None]


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        ("r.py:f", ("r.py:f", 1)),
        ("r.py:f:1e-1", ("r.py:f", 0.1)),
        (r"C:\r.py:inf", (r"C:\r.py:inf", 1)),
    ],
)
def test_a_weight_is_told_from_a_function(spec, parts):
    assert split_spec(spec) == parts


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lenght", "Did you mean length"),
        ("length:lots", "NAME:WEIGHT"),
        ("length:nan", "NAME:WEIGHT"),
        ("r.py", "names no function"),
        ("absent.py:f", "does not exist"),
    ],
)
def test_a_bad_name_is_explained(spec, message):
    with pytest.raises(InputError, match=message):
        load_reward(spec, EIGHT, [])


def test_a_reward_is_called_as_trl_calls_it(own):
    reward = own("""
        import numpy

        def f(prompts, completions, completion_ids, **columns):
            assert (prompts, completions) == (["Why?"] * 2, ["one", "two"])
            assert columns.pop("topic") == ["cats"] * 2
            assert list(columns) == ["trainer_state", "log_metric", "log_extra"]
            return numpy.array([len(ids) for ids in completion_ids])
    """)
    assert reward.score(EXAMPLE, GROUP) == [3, 12]


def test_a_chats_completions_are_messages_and_a_reward_may_be_async(own):
    reward = own("async def f(completions): return [c[0]['content'] == 'two' for c in completions]")
    assert reward.score(Example([{"role": "user", "content": "Why?"}], ROW), GROUP) == [0, 1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1.0, float('nan')]", "returned nan"),
        ("return [1.0, 'high']", "returned 'high'"),
        ("return [1.0]", "returned 1 values for the 2 completions"),
        ("return 0.5", "returned 0.5 for the 2 completions"),
        ("return 1 / 0", "ZeroDivisionError: division by zero (my rewards.py, line 2)"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_bad_result_names_the_reward_and_the_row(own, body, message):
    with pytest.raises(RewardError) as error:
        own(f"def f(**_):\n    {body}").score(EXAMPLE, GROUP)
    for phrase in (message, "my rewards.py:f", "posts.csv, line 7"):
        assert phrase in str(error.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(completions, answer): ...", "needs answer, but can have: topic"),
        ("def ff(): ...", "Did you mean ff"),
        ("import no_such_package", "no_such_package.* line 1"),
        ("def f(:", "SyntaxError"),
    ],
)
def test_a_bad_file_is_refused_before_the_run(own, source, message):
    with pytest.raises(InputError, match=message):
        own(source)


def test_an_async_reward_keeps_its_event_loop(own):
    reward = own("""
        import asyncio

        async def f(completions):
            LOOPS.add(asyncio.get_running_loop())
            return [len(LOOPS)] * 2

        LOOPS = set()
    """)
    assert [reward.score(EXAMPLE, GROUP) for _ in range(2)] == [[1, 1]] * 2


def test_a_reward_can_import_the_users_own_evaluation_module(own, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "evaluation.py").write_text("SCORE = 7")
    reward = own("from evaluation import SCORE\ndef f(): return [SCORE] * 2")
    assert reward.score(EXAMPLE, GROUP) == [7, 7]
    assert hasattr(sys.modules["evaluation"], "overlap")
