"""TextArena's games, reasoning-gym's tasks, and the built-in calculator."""

import json
import random

import pytest

from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.data import DataSettings, gym, load_dataset
from mlxcluster.data.calculator import calculator
from mlxcluster.errors import InputError
from mlxcluster.lm import ChatEncoder, find_model
from mlxcluster.lm.replies import Assistant
from mlxcluster.rl.environments import Environments
from mlxcluster.rl.settings import EpisodeSettings
from tests.support.runs import lines, read


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))


def test_a_game_is_won_by_following_its_hints():
    textarena = pytest.importorskip("textarena")
    name = "GuessTheNumber-v0"
    (theirs := textarena.make(f"{name}-raw")).reset(num_players=1, seed=7)
    [instance] = Environments(EpisodeSettings(environment=(f"textarena:{name}",))).instances([None])
    assert not instance.tools
    assert "Guess The Number" in instance.reset({}, "row", seed=7, own_seed=random.getrandbits(8))
    game, low, high = instance.environment, 1, 20
    while hint := game.on_reply(str(guess := (low + high) // 2)):
        assert hint in ("The target number is higher.", "The target number is lower.")
        low, high = (guess + 1, high) if "higher" in hint else (low, guess - 1)
    assert (guess, game.get_reward()) == (theirs.game_number, 1)
    with pytest.raises(InputError, match=f"Did you mean .*{name}"):
        Environments(EpisodeSettings(environment=("textarena:GuessTheNumber",)))


def test_a_game_that_is_broken_off_is_lost():
    pytest.importorskip("textarena")
    games = Environments(EpisodeSettings(environment=("textarena:Bandit-v0",)))
    [instance] = games.instances([None])
    instance.reset({}, "row", seed=7, own_seed=0)
    assert (games.reward_names, instance.environment.get_reward()) == (["Bandit-v0"], -1)


@pytest.mark.parametrize("flag", ["--environment=any.py:Any", "--task=gym:any"])
def test_what_brings_its_own_data_is_spared_the_limits_of_the_bundled_sample(flag):
    assert parse_train_arguments(["--algo=grpo"]).settings.max_tokens
    assert parse_train_arguments(["--algo=grpo", flag]).settings.max_tokens is None


def test_a_gym_task_is_trained_on_and_scored_by_its_own_rule(cli, monkeypatch):
    reasoning_gym = pytest.importorskip("reasoning_gym")
    task = "gym:chain_sum:size=60,max_digits=2"
    theirs = reasoning_gym.create_dataset("chain_sum", size=60, seed=0, max_digits=2)
    for example, entry in zip(
        load_dataset(DataSettings(data=task), columns=None).everything, theirs, strict=True
    ):
        assert example.prompt == entry["question"]
        for answer in (entry["answer"], "about " + entry["answer"], "12345"):
            ours = gym.score(example.row, f"So: <answer>{answer}</answer>")
            assert ours == theirs.score_answer(answer, entry)

    arguments = [x for x in cli.train_arguments("--steps 1") if x not in ("--data", "posts.jsonl")]
    cli.run([*arguments, "--task", task]).ok()
    assert lines("run/rollouts.jsonl")[0]["rewards"].keys() == {"gym"}
    cli.command("eval reward --checkpoint-dir run --out results").ok()
    assert read("results/summary.json")["rewards"] == [["gym", 1.0]]
    cli.run([*arguments, "--task", "gym:chainsum"]).fails(2, "chain_sum")
    cli.run([*arguments, "--task", "gym:chain_sum:digits=2"]).fails(2, "digits", "options")

    def first_of(name):
        return load_dataset(DataSettings(data=f"gym:{name}:size=1"), columns=None).everything[0]

    grid = first_of("rearc")  # Its scorer compares tuples.
    assert gym.score(grid.row, f"<answer>{grid.reference}</answer>") == 1
    evaluated = first_of("countdown")
    assert gym.score(evaluated.row, evaluated.reference) == 1
    monkeypatch.setattr(gym, "TIMEOUT_S", 0.1)
    assert gym.score(evaluated.row, "9**9**9") == 0


def test_the_calculator_does_sums_and_nothing_else():
    assert [*map(calculator, ["2 * (3 + 4)", " -7 / 2", "0.1 + 0.2"])] == ["14", "-3.5", "0.3"]
    for expression in ("9**9**9", "__import__('os')", "'a' * 9", "1+" * 200 + "1"):
        with pytest.raises(ValueError, match=r"only numbers|too long"):
            calculator(expression)


def test_no_held_out_calculator_problem_is_in_the_chats():
    def numbers(text):
        return frozenset(x for x in text.replace('"', " ").split() if x.isdigit())

    chats = load_dataset(DataSettings(data="calculator-episodes")).everything
    seen = {numbers(json.dumps(chat.messages[1])) for chat in chats}
    problems = load_dataset(DataSettings(data="calculator"))
    for split, is_seen in ((problems.train, True), (problems.test, False)):
        for problem in split:
            expression, _, answer = problem.reference.splitlines()[0].partition(" = ")
            assert eval(expression) == int(answer)
            assert (numbers(expression) in seen) == is_seen


def test_the_calls_that_the_sft_recipe_teaches_are_read_back(agent):
    settings = parse_train_arguments(["--config", "calculator-sft"]).settings
    chats = ChatEncoder(find_model(str(agent())), settings)
    example, assistant = load_dataset(settings).train[0], Assistant(chats)
    asked, call, result, answer = example.messages
    prompt = assistant.prompt([asked], example.tools)
    written = chats.turn([asked, call], example.tools).answer
    [found] = assistant.parse(prompt, written)["tool_calls"]
    assert found["function"] == call["tool_calls"][0]["function"]
    appended = prompt.tokens + written + assistant.next_prompt(prompt, [result]).tokens
    assert appended == chats.turn([asked, call, result, answer], example.tools).prompt
