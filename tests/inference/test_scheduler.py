"""The scheduler and the prefix cache, with lists of tokens for a model."""

import random

import pytest

from mlxcluster.inference.requests import Request
from mlxcluster.inference.scheduler import PROMPT_CHUNK_TOKENS, Limits, Scheduler


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_leaves_each_sequence_its_own_tokens_within_the_cache(seed):
    """Lists of tokens stand in for the stages' caches."""
    draw, stages = random.Random(seed), 1 + seed % 3
    limits, owners = Limits(4, 1024, stages, forks_anywhere=seed % 5 > 1), {}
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
            for sequence, start, count, predicts, _ in batch.pieces:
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
