import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from evaluation.intervals import holm, paired_test, pass_at_k
from tests.support import ROOT
from tests.support.disks import write
from tests.support.runs import read, write_rows

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


@pytest.mark.parametrize("two_sided", [False, True])
def test_the_paired_test_equals_scipys(two_sided):
    rng = np.random.default_rng(0)
    before = rng.normal(size=30)
    after = before + rng.normal(0.1, 0.3, size=30)
    found = paired_test(before.tolist(), after.tolist(), two_sided=two_sided, alpha=0.1)
    oracle = stats.ttest_rel(after, before, alternative="two-sided" if two_sided else "greater")
    assert found.p_value == pytest.approx(oracle.pvalue)
    assert found.interval == pytest.approx(stats.ttest_rel(after, before).confidence_interval(0.9))


def test_right_or_wrong_answers_take_mcnemars_test():
    before, after = [False] * 4 + [True] * 6, [True] * 9 + [False]
    assert paired_test(before, after, two_sided=False, alpha=0.05).p_value == pytest.approx(6 / 32)


def test_identical_scores_are_no_evidence():
    assert paired_test([0.5, 0.7], [0.5, 0.7], two_sided=True, alpha=0.05).p_value == 1


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_equals_counting_every_subset(k):
    subsets = list(itertools.combinations([1, 1, 0, 0, 0, 0], k))
    assert pass_at_k(6, 2, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.fixture
def evaluate(cli):
    def run(name, words, flags="--no-judge", count=12):
        rng = random.Random(name)
        rows = [
            {
                "prompt": f"Post {i}",
                "reference": " ".join(WORDS),
                "generated": " ".join(WORDS[: words + rng.randrange(3)]),
            }
            for i in range(count)
        ]
        write_rows(f"{name}.jsonl", rng.sample(rows, count))
        cli.command(f"eval summarization --summaries {name}.jsonl --out {name} {flags}").ok()

    return run


@pytest.mark.parametrize(
    ("words", "flags", "verdict"),
    [
        (7, "", "The candidate is better (rougeL +"),
        (4, "", "The candidate is not "),
        (2, "", "--two-sided tests whether it is worse"),
        (2, "--two-sided", "The candidate is worse (rougeL -"),
        (7, "--alpha 1e-30", "not shown to be better"),
    ],
)
def test_verdicts_pair_rows_by_example_not_by_position(cli, evaluate, words, flags, verdict):
    evaluate("a", 4)
    evaluate("b", words)
    assert (
        verdict in cli.command(f"eval compare --baseline-run a --candidate-run b {flags}").ok().out
    )

    def rouge(name):
        return [
            row["scores"]["rougeL"]
            for row in sorted(read(f"{name}/rollouts.json"), key=lambda r: r["document"])
        ]

    expected = stats.ttest_rel(
        rouge("b"), rouge("a"), alternative="two-sided" if "sided" in flags else "greater"
    )
    found = read("b/against__a/comparison.json")["metrics"]["rougeL"]
    assert found["p_value"] == pytest.approx(expected.pvalue)
    assert found["p_value"] <= found["p_adjusted"] <= 3 * found["p_value"]


def test_runs_on_other_examples_or_judges_are_refused(cli, evaluate, server):
    evaluate("a", 4, f"--judge-base-url {server.url}", 2)
    evaluate("more", 4, f"--judge-base-url {server.url}", 3)
    evaluate("other", 4, f"--judge-base-url {server.url} --judge-model strict", 2)
    server.model = "llama.gguf"
    evaluate("served", 4, f"--judge-base-url {server.url}", 2)
    compare = "eval compare --baseline-run a --candidate-run"
    cli.command(f"{compare} more").fails(2, "different examples", "they share 2")
    cli.command(f"{compare} other").fails(2, "different judges", "gpt-4o-mini", "strict")
    cli.command(f"{compare} served").fails(2, "different judges", "as llama.gguf")
    cli.command(f"{compare} nowhere").fails(2, "--candidate-run nowhere holds no summary.json")


@pytest.mark.parametrize("name", ["evaluation.json", "report.html", ".lock"])
def test_an_evaluation_overwrites_no_file_of_a_users(cli, evaluate, name):
    write({"a/.summary.json": "mine", f"b/{name}": "{}"})
    evaluate("a", 4)
    again = "eval summarization --summaries a.jsonl --no-judge --out"
    cli.command(f"{again} b").fails(2, f"{name} would be overwritten")
    assert (Path("a/.summary.json").read_text(), Path("b", name).read_text()) == ("mine", "{}")
    write({"a/evaluation.json": json.dumps(read("a/evaluation.json") | {"written_by": "0.9"})})
    cli.command(f"{again} a").ok()


@pytest.mark.parametrize("name", ["comparison.json", "comparison.png"])
def test_a_comparison_replaces_only_a_comparison(cli, evaluate, name):
    evaluate("a", 4)
    compare = "eval compare --baseline-run a --candidate-run a --out"
    write({f"mine/{name}": "{}"})
    cli.command(f"{compare} mine").fails(2, f"{name} would be overwritten")
    assert [path.read_text() for path in Path("mine").iterdir()] == ["{}"]
    for _ in range(2):
        cli.command(f"{compare} ours").ok()


def test_results_of_format_1_still_compare_and_resume(cli, server):
    shutil.copytree(ROOT / "tests/fixtures/evaluation-1", ".", dirs_exist_ok=True)
    flags = f"--summaries given.jsonl --judge-base-url {server.url}"
    cli.command(f"eval summarization {flags} --out new").ok()
    result = cli.command("eval compare --baseline-run stored --candidate-run new").ok()
    assert "composite +1.000" in result.out
    server.requests.clear()
    cli.command(f"eval summarization {flags} --out stored").ok()
    assert (read("stored/summary.json")["composite"], server.requests) == (2, [])
