"""The scheduler and the prefix cache, with lists of tokens for a model."""

import itertools
import random

import pytest

from mlxcluster.inference.requests import Request
from mlxcluster.inference.scheduler import PROMPT_CHUNK_TOKENS, Limits, Scheduler

IDS = itertools.count()


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_leaves_each_sequence_its_own_tokens_within_the_cache(seed):
    """Lists of tokens stand in for the stages' caches."""
    draw, stages = random.Random(seed), 1 + seed % 3
    limits, owners = Limits(4, 1024, stages, seed % 5 > 1, rewritten_tokens=seed % 4 * 16), {}
    scheduler, caches, under_way, unfinished = Scheduler(limits), {}, [], set()

    def client_of(request):
        return "aaaaabc"[request % 7] if seed % 2 else "a"

    stem = [draw.randrange(9) for _ in range(600)]
    for step in range(2000):
        if step < 200 and draw.random() < 0.3:
            prompt = stem[: draw.randrange(600)] + [draw.randrange(9)] * draw.randint(1, 70)
            request = Request(step, prompt, len(prompt), draw.randint(1, 9), (), step % 4 > 0)
            scheduler.add(request._replace(client=client_of(step), scope=client_of(step)))
            unfinished.add(step)
        if unfinished and draw.random() < 0.05:
            scheduler.remove(unfinished.pop())
        while len(under_way) < stages and (batch := scheduler.next_batch()):
            under_way.append(batch)
            assert len(batch.tokens) <= PROMPT_CHUNK_TOKENS + 4 and len(scheduler.running) <= 4
            for sequence, source, length in batch.changes:
                if source is None:
                    caches.pop(sequence, None)
                else:
                    owner = owners.get(source, source)  # A snapshot is its source's.
                    if sequence < 0:
                        owners[sequence] = owner
                    else:
                        assert (owner % 4 > 0) == (sequence % 4 > 0)
                        assert client_of(owner) == client_of(sequence)
                    assert limits.forks_anywhere or length == len(caches[source])
                    caches[sequence] = caches[source][:length]
            tokens = iter(batch.tokens)
            for sequence, start, count, predicts, *_ in batch.pieces:
                cache = caches.setdefault(sequence, [])
                assert len(cache) == start
                cache += [next(tokens) for _ in range(count)]
                assert predicts == (cache == scheduler.running[sequence].tokens)
            assert sum(len(cache) for cache in caches.values()) <= 1024
        for piece in under_way.pop(0).pieces if under_way else ():
            if piece.predicts and (running := scheduler.running.get(piece.sequence)):
                running.tokens.append(draw.randrange(9))
                if running.written == running.request.max_tokens:
                    scheduler.remove(piece.sequence)
                    unfinished.remove(piece.sequence)
    assert not (unfinished or scheduler.running or scheduler.waiting)


def run_batch(scheduler):
    """Gives the requests that wrote a token."""
    writers = [piece.sequence for piece in scheduler.next_batch().pieces if piece.predicts]
    for request in writers:
        scheduler.running[request].tokens.append(0)
        if scheduler.running[request].written == scheduler.running[request].request.max_tokens:
            scheduler.remove(request)
    return writers


@pytest.mark.parametrize(
    ("requests", "prompt_tokens", "max_tokens"),
    [(60, 5, 500), (2, 5, 8000), (2, 8000, 5)],
    ids=["every slot", "all the cache", "long prompts"],
)
def test_a_newcomer_writes_in_the_next_batch_whatever_another_has_taken(
    requests, prompt_tokens, max_tokens
):
    scheduler = Scheduler(Limits(16, 16384))
    for request in range(requests):
        scheduler.add(
            Request(request, [request] * prompt_tokens, prompt_tokens, max_tokens, (), client="a")
        )
    run_batch(scheduler)
    scheduler.add(Request(100, [1] * 100, 100, 1000, (), client="b"))
    assert 100 in run_batch(scheduler)


def test_clients_take_turns_at_a_single_slot():
    scheduler = Scheduler(Limits(1, 4096))
    for request, client in enumerate("aaaabbc"):
        scheduler.add(Request(request, [1], 1, 1, (), client=client))
    assert "".join("aaaabbc"[run_batch(scheduler)[0]] for _ in range(7)) == "abcabaa"


def test_requests_are_spread_over_the_pipeline():
    scheduler = Scheduler(Limits(16, 4096, stages=3))
    for request in range(6):
        scheduler.add(Request(request, [request, 2], 2, 5, ()))
    assert [len(scheduler.next_batch().pieces) for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize("forks_anywhere", [True, False])
def test_a_long_prompt_is_prefilled_once_for_all_its_completions_and_for_a_retry(forks_anywhere):
    scheduler, prompt = Scheduler(Limits(8, 8192, 1, forks_anywhere)), list(range(600))
    tokens = 0
    for group in (range(4), range(4, 5)):
        for request in group:
            scheduler.add(Request(request, prompt, 600, 1, ()))
        while batch := scheduler.next_batch():
            tokens += len(batch.tokens)
            for piece in batch.pieces:
                if piece.predicts:
                    scheduler.remove(piece.sequence)
    assert tokens == 599 + 5


def prefilled(scheduler, prompt, reply):
    """How many of the prompt's tokens are run."""
    request, count = next(IDS), 0
    scheduler.add(Request(request, prompt, len(prompt), len(reply), ()))
    for token in reply:
        while True:
            [piece] = scheduler.next_batch().pieces
            count += piece.tokens
            if piece.predicts:
                break
        scheduler.running[request].tokens.append(token)
    scheduler.remove(request)
    return count - (len(reply) - 1)


def words(count):
    return [next(IDS) for _ in range(count)]


@pytest.mark.parametrize("cache_tokens", [12_000, 100_000])
@pytest.mark.parametrize("forks_anywhere", [True, False])
def test_an_agents_prompt_is_prefilled_once_though_its_reasoning_is_dropped(
    forks_anywhere, cache_tokens
):
    """Qwen's template keeps reasoning through a loop of tool calls, until the user speaks."""
    scheduler = Scheduler(Limits(1, cache_tokens, 1, forks_anywhere, rewritten_tokens=32))
    think, history, new = words(2), words(2000), 2000
    for steps in (1, 1, 12, 1, 3):
        with_reasoning, plain = list(history), []
        for _ in range(steps):
            reasoning, call, result = words(10), words(5), words(40)
            assert prefilled(scheduler, with_reasoning + think, reasoning + call) <= new + 32 + 2
            with_reasoning += think + reasoning + call + result
            plain += call + result
            new = len(result)
        history, new = history + plain, len(plain)


def test_conversations_share_a_system_prompt_on_a_recurrent_model():
    scheduler, system = Scheduler(Limits(4, 99_999, 1, False, rewritten_tokens=32)), words(900)
    counts = [prefilled(scheduler, system + words(100), words(3)) for _ in range(9)]
    assert counts == [1000, 1000] + [100] * 7
