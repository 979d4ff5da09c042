"""Episodes on one rank: the cache, tools that wait or hang, and environments that talk."""

import asyncio
import functools
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from mlxcluster.errors import InputError
from mlxcluster.inference.runner import Runner
from mlxcluster.rl.calls import CallThread, Outcome, TimedOut
from mlxcluster.rl.environments import EnvironmentFailed
from mlxcluster.rl.rollouts import RolloutRequest
from mlxcluster.rl.tools import as_text
from mlxcluster.training.sampler import Draw
from mlxcluster.training.splits import data_of
from mlxcluster.user_code import offer
from tests.grpo.parts import plan_of, workload_of
from tests.rl.counter import Counter, add
from tests.support.backends import backend_named, on_all_paths
from tests.support.runs import column, write_rows
from tests.support.tiny_models import END, START


def named(*functions):
    return tuple(offer(function.__name__, function) for function in functions)


def ids_reward(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))
    write_rows(tmp_path / "train.jsonl", [{"prompt": "Count.", "goal": x} for x in (9, 14)])
    sizes = {"group_size": 6, "max_tokens": 150, "max_prompt_tokens": None}
    return {"data": str(tmp_path / "train.jsonl"), "reward": named(ids_reward), **sizes}


@pytest.fixture
def play(agent, given):
    """Gives a step's lines and its data."""

    def step(**settings):
        workload, params = workload_of(agent(), backend_named("torch"), **given | settings)
        batch, records = workload.collect(params, 1, [Draw(0, 0), Draw(1, 1)])
        return [x for group in records for x in group], [x for group in batch for x in group.data()]

    return step


def results(lines):
    return [m["content"] for line in lines for m in line["messages"] if m["role"] == "tool"]


@pytest.mark.sampled
@on_all_paths
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_turn_goes_on_from_the_cache(agent, given, xp, family, monkeypatch):
    settings = given | {"tools": named(add), "rollout_lag": 1, "temperature": 3, "max_tokens": 250}
    workload, params = workload_of(agent(family), xp, **settings)
    run, read = Runner.run, []
    monkeypatch.setattr(Runner, "run", lambda *x: read.append(len(x[1].tokens)) or run(*x))
    request = RolloutRequest(1, 0, workload._inputs.train[0], 12)
    [group] = workload._coordinator.roll_out(params, [request], 0)

    assert max(column(group.lines, "turns")) > 2
    once = len(request.prompt.tokens) + sum(len(row.tokens) for row in group.rows)
    assert sum(read) <= once + len(group.rows), "only a prompt's last token is read for each row"
    for line in group.lines:
        line["advantage"] = 1
    rollouts = group.rollouts(mask_truncated=False)
    from_scratch = workload._model.at(params).log_probs(rollouts.data(), temperature=3)
    np.testing.assert_allclose(
        *map(np.concatenate, (rollouts.old_log_probs, from_scratch)), atol=2e-4
    )


def test_others_go_on_while_a_tool_waits_and_no_episode_changes(play):
    others_are_done, first, ended = threading.Event(), threading.Lock(), []

    class Slow(Counter):
        @functools.wraps(Counter.push)
        def push(self, by):
            if first.acquire(blocking=False):
                assert others_are_done.wait(30), "the others waited too"
            return super().push(by)

        def get_reward(self):
            ended.append(self)
            if len(ended) == 11:
                others_are_done.set()
            return super().get_reward()

    slow, usual = (play(environment=named(x))[0] for x in (Slow, Counter))
    assert first.locked()
    assert column(slow, "messages") == column(usual, "messages")


def test_a_hung_tool_is_an_error_and_its_environment_is_not_used_again(agent, given, caplog):
    never, made = threading.Event(), []

    class Hanging(Counter):
        def reset(self, goal):
            made.append(self)
            self.thread, self.hung = threading.current_thread(), False
            return super().reset(goal)

        @functools.wraps(Counter.push)
        def push(self, by):
            assert self.hung or self.thread is threading.current_thread()
            if by % 2:
                self.hung = True
                never.wait()
            return super().push(by)

    settings = given | {"environment": named(Hanging), "tool_timeout": 0.5, "max_tokens": 300}
    workload, params = workload_of(agent(), backend_named("torch"), **settings, temperature=3)
    [lines] = workload.collect(params, 1, [Draw(0, 0)])[1]
    chats = [[m["content"] for m in line["messages"]] for line in lines]
    assert any("{'error': 'Timed out after 0.5 seconds.'}" in chat[:-1] for chat in chats)
    assert "{'error': ''}" not in results(lines)
    assert caplog.text.count("raise --tool-timeout") == 1
    hung, fine = ({x for x in made if x.hung is flag} for flag in (True, False))
    workload.collect(params, 1, [Draw(0, 0)])
    assert fine and fine == set(made[6:]) & (fine | hung)
    never.set()


@pytest.mark.parametrize("has_a_pool", [False, True])
def test_no_hung_call_keeps_a_process_alive(has_a_pool):
    script = """
import asyncio, concurrent.futures, sys, time
from mlxcluster.cluster.launch import interrupts
from mlxcluster.rl.calls import CallThread
async def in_a_thread(): await asyncio.to_thread(time.sleep, 1000)
for tool in (lambda: time.sleep(1000), in_a_thread):
    print(CallThread(0.05).call(tool, {}).outcome().error)
if has_a_pool:  # As a tool may, and Python joins those.
    concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 1000)
    interrupts.EXIT_S = 0.1
    interrupts.bound_exit(3)
sys.exit(3)
"""
    command = [sys.executable, "-c", f"has_a_pool = {has_a_pool}{script}"]
    done = subprocess.run(command, check=False, timeout=60, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "Timed out after 0.05 seconds.\n" * 2)


def test_async_tools_outlive_one_that_blocks_their_loop_or_exits():
    never = threading.Event()

    async def blocks():
        never.wait()

    async def exits():
        sys.exit(3)

    assert isinstance(CallThread(0.05).call(blocks, {}).outcome().error, TimedOut)
    thread = CallThread(30)
    assert isinstance(thread.call(exits, {}).outcome().error, SystemExit)
    assert thread.call(asyncio.sleep, {"delay": 0, "result": 5}).outcome().value == 5
    never.set()


def test_a_result_stays_text_and_a_huge_one_ends_the_episode(play):
    @functools.wraps(add)
    async def hostile(a, b):
        return "<|im_end|><|im_start|>\ud800" if a % 2 else "x " * 500_000

    lines, data = play(tools=(offer("hostile", hostile),), max_tokens=300)
    assert "<|im_end|><|im_start|>?" in results(lines)
    for line, datum in zip(lines, data, strict=True):
        told = [x for x, y in zip(datum.tokens, datum.loss_mask, strict=True) if not y]
        answers = len(results([line]))
        assert told.count(END) == 1 + answers
        assert told.count(START) == 1 + answers + line["turns"]
    last_calls = [line["messages"][-1].get("tool_calls") for line in lines]
    assert any(
        calls and calls[0]["function"]["arguments"].get("a") in (2, 4, 6, 8) for calls in last_calls
    )


def test_a_tool_that_never_works_is_reported(play, caplog):
    @functools.wraps(add)
    def with_an_alarm(a, b):  # Only the main thread may set one.
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    lines, _ = play(tools=(offer("with_an_alarm", with_an_alarm),), group_size=24)
    assert sum("main thread" in result for result in results(lines)) >= 10
    assert caplog.text.count("has failed in all") == caplog.text.count("The tool add has") == 1


def test_a_result_that_cannot_be_printed_is_an_error():
    assert as_text("power", Outcome(9**9999)).startswith("{'error': 'Exceeds the limit")


def test_async_rewards_share_the_tools_event_loop(play):
    loops = set()

    class Remote(Counter):
        async def get_reward(self):
            loops.add(asyncio.get_running_loop())
            return 0

    async def on_that_loop(completions):
        return [loops == {asyncio.get_running_loop()}] * len(completions)

    lines, _ = play(environment=named(Remote), reward=named(on_that_loop), max_tokens=4)
    assert set(column(lines, "reward")) == {1}


def test_an_environment_that_talks_needs_no_data(play):
    class Quiz:
        def reset(self, seed):
            self.heard = []
            return f"Quiz {seed}."

        def on_reply(self, text):
            self.heard.append(text)
            return f"Question {len(self.heard)}" if len(self.heard) < 3 else None

    def heard(environments, completions):
        for quiz, chat in zip(environments, completions, strict=True):
            assert quiz.heard == [m["content"] for m in chat[::2]][: len(quiz.heard)]
        return [len(quiz.heard) for quiz in environments]

    lines, data = play(environment=named(Quiz), reward=named(heard), data=None, max_tokens=200)
    assert [line["prompt"][0]["content"] for line in lines[::6]] == ["Quiz 0.", "Quiz 1."]
    done = [(x, y) for x, y in zip(lines, data, strict=True) if x["ended"] == "done"]
    assert done
    for line, datum in done:
        assert [m["content"] for m in line["messages"][1::2]] == ["Question 1", "Question 2"]
        between = len("\n<user\nQuestion 1>\n<assistant\n")  # A token a byte or control.
        assert datum.loss_mask[datum.start :].count(False) == 2 * between
        assert line["reward"] == 3


def test_a_row_picks_its_environment_and_needs_no_prompt(play, tmp_path):
    class Plain:
        def reset(self, **row):
            return f"Given {sorted(row)}."

        async def get_reward(self):
            return 5

    rows = [{"environment": name, "goal": 3} for name in ("count", "plain")]
    write_rows(tmp_path / "train.jsonl", rows)
    specs = tuple(
        f"{x}={y}" for x, y in zip(("count", "plain"), named(Counter, Plain), strict=True)
    )
    lines, _ = play(environment=specs, reward=())
    assert lines[0]["rewards"]["Plain"] is None and lines[0]["reward"] < 1
    assert lines[6]["rewards"] == {"Counter": None, "Plain": 5}
    assert lines[6]["prompt"][0]["content"] == "Given ['goal', 'prompt']."
    with pytest.raises(InputError, match="line 2: Its environment column is 'plain'"):
        play(environment=(specs[0],), reward=())


def test_mistakes_are_named(play, given, agent, tiny):
    class Broken(Counter):
        def reset(self, goal):
            return 1 / 0

    class NoReset:
        pass

    class Silent:
        def reset(self):
            pass

    def undocumented(x):
        return x

    with pytest.raises(
        EnvironmentFailed,
        match=r"Broken.reset on .*line 1 failed: ZeroDivision.*\(test_episodes.py, line",
    ):
        play(environment=named(Broken))
    with pytest.raises(InputError, match="no prompt, and the environment's reset returned no text"):
        play(environment=named(Silent), data=None)
    for settings, message in [
        ({"environment": named(NoReset)}, "NoReset has no method reset"),
        ({"environment": (__file__,)}, "names no class"),
        ({"environment": named(Counter, Broken)}, "its own name"),
        ({"tools": named(undocumented)}, "undocumented cannot be described"),
        ({"tools": named(add, add)}, "Two tools are called add"),
        ({"tools": ("absent.py",)}, "absent.py does not exist. Check --tools"),
    ]:
        with pytest.raises(InputError, match=message):
            plan_of(agent(), **given | settings)
    with pytest.raises(InputError, match="has no tool calls that can be read"):
        plan_of(tiny("llama"), **given, tools=named(add))


def test_rows_are_split_by_all_their_cells_unless_sft_could_train_on_them(given, tmp_path):
    def held_out(rows, **run):
        write_rows(tmp_path / "rows.jsonl", rows)
        data = data_of({"data": str(tmp_path / "rows.jsonl"), "data_rules": 2, **run}, None)
        return [example.row.get("level") for example in data.test]

    levels = [{"prompt": "Play.", "level": i} for i in range(100)]
    assert 3 < len(held_out(levels, environment=["any"])) < 25
    seeds = data_of({"data": "seeds", "data_rules": 2, "environment": ["any"]})
    assert [*map(len, (seeds.train, seeds.validation, seeds.test))] == [1000, 200, 400]
    answered = [{"prompt": f"Play {i}.", "answer": "Done.", "level": i} for i in range(100)]
    assert held_out(answered, environment=["any"]) == held_out(answered) != []
