"""Replies of a random model that are held to a schema, checked by `jsonschema`."""

import json
import random

import jsonschema
import pytest

from mlxcluster.arrays import load_backend
from mlxcluster.errors import InputError
from mlxcluster.inference import json_schema
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.grammar import Grammars
from mlxcluster.inference.json_schema import json_grammar
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.requests import Request
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.scheduler import Limits
from mlxcluster.lm import Tokenizer, find_model, load_predictor
from tests.support.language_models import PROMPT
from tests.support.schemas import random_schema


@pytest.fixture
def tokenizer(tiny):
    return Tokenizer(find_model(str(tiny("llama"))))


@pytest.fixture
def run(tiny, tokenizer):
    """Each request's tokens. The `late` one arrives at the sixth step."""
    predictor = load_predictor(
        find_model(str(tiny("llama"))), load_backend("torch", "cpu"), "float32"
    )

    def run(requests, max_batch=16, late=None):
        limits, grammars = Limits(max_batch, 1 << 16), Grammars(tokenizer.for_grammars)
        engine = Engine(Pipeline(Runner(predictor.decoder())), limits, grammars)
        replies, step = {}, 0
        for request in requests:
            engine.scheduler.add(request)
        while not engine.is_idle:
            if (step := step + 1) == 6 and late:
                engine.scheduler.add(late)
            for token in engine.step():
                replies.setdefault(token.request, []).append(token)
        return replies

    return run


def asking(number, grammar, **options):
    options = {"temperature": 1.0, "seed": [number], "grammar": grammar, **options}
    return Request(number, PROMPT, len(PROMPT), 120, range(30), **options)


def ids(reply):
    return [token.token for token in reply]


def test_200_random_schemas_give_valid_json_unless_the_reply_is_cut_off(run, tokenizer):
    schemas = [random_schema(random.Random(seed)) for seed in range(200)]
    replies = run([asking(i, json_grammar(schema)) for i, schema in enumerate(schemas)])
    assert {reply[-1].finish for reply in replies.values()} == {"stop", "length"}
    whole = {i: reply for i, reply in replies.items() if reply[-1].finish == "stop"}
    assert len(whole) > 150
    for i, reply in whole.items():
        jsonschema.validate(json.loads(tokenizer.spell(ids(reply))), schemas[i])


def test_a_reply_is_the_same_when_it_is_preempted_or_moved_and_leaves_others_free(run):
    grammar = json_grammar({"type": "array", "items": {"type": "boolean"}, "minItems": 4})
    requests = [asking(0, grammar), asking(1, grammar), asking(2, "", client="other")]
    alone = [ids(run([request])[request.id]) for request in requests]
    together = run(requests[:2], max_batch=2, late=requests[2])
    assert [ids(together[i]) for i in range(3)] == alone
    moved = requests[0]._replace(tokens=PROMPT + alone[0][:9])
    assert ids(run([moved])[0]) == alone[0][9:]


def test_a_matchers_error_fails_only_its_request(run, tokenizer):
    replies = run([asking(0, 'start: "ab" nothing\nnothing: nothing'), asking(1, 'start: "abcde"')])
    assert replies[0][-1].error and replies[0][-1].finish == "error"
    assert tokenizer.spell(ids(replies[1])) == "abcde"


def chain(length, depth=0):
    links = {str(i): nested({"$ref": f"#/$defs/{i + 1}"}, depth) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def nested(part, depth):
    for _ in range(depth):
        part = {"type": "array", "minItems": 1, "items": part}
    return part


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "integer", "minimum": 3, "maximum": 2}, "^Unsatisfiable.*maximum \\(2\\).$"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "itself"),
        ({"anyOf": [nested({"$ref": "#"}, 2), {"$ref": "#"}]}, "itself"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "object", "properties": 3, "required": [[]], "allOf": 1}, "must be"),
        (chain(199, 8), "too large"),
        (nested({}, 500), "too large"),
        ({"properties": {str(i): {} for i in range(5000)}}, "too large"),
        ({"const": "a" * 300_000}, "limit"),
    ],
)
def test_a_schema_that_is_too_large_or_cannot_be_met_is_refused(tokenizer, schema, reason):
    with pytest.raises(InputError, match=reason):
        Grammars(tokenizer.for_grammars).check(json_grammar(schema))


def test_the_deepest_schemas_within_the_limits_compile(tokenizer):
    grammars = Grammars(tokenizer.for_grammars)
    for depth in (0, 8, 58):
        links = json_schema.MAX_DEPTH_THROUGH_REFERENCES // (depth + 2) - 1
        grammars.check(json_grammar(chain(links, depth)))
    grammars.check(json_grammar({"anyOf": [nested({"$ref": "#"}, 1), {"type": "null"}]}))
