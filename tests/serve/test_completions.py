"""What agents and benchmarks need of a split server: schemas, scores and long prompts."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch
from transformers import AutoTokenizer

from mlxcluster.serve.http import dispatcher
from tests.support import fleets
from tests.support.language_models import with_transformers
from tests.support.serving import ENDLESS, check_replies, greedy_reply, serving

SAMPLING = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "min_p": 0.3, "repetition_penalty": 1.5}
# As Qwen3.5's, it opens the reasoning, and drops that from earlier turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n(thinking)\n{% endif %}"
)
PROMPTS = [[40 + i * i % 90 for i in range(length)] for length in (300, 1, 7)]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A hybrid, whose recurrent state cannot go back."""
    folder = shutil.copytree(tiny("lfm2"), tmp_path_factory.mktemp("agents") / "model")
    config = json.loads((path := folder / "generation_config.json").read_text())
    path.write_text(json.dumps(config | SAMPLING | {"do_sample": True}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module", params=fleets("torch,mlx-as-gpu"))
def client(folder, request):
    with serving(folder, request.param) as client:
        yield client


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_transformers_does(client, folder, max_tokens):
    """The last token ends the reply, and the harness counts on finding it all the same."""
    ends = {"logit_bias": {"257": 100}, "max_tokens": max_tokens}
    reply = client.complete(PROMPTS, echo=True, logprobs=1, **ends)
    reference, tokenizer = with_transformers(folder), AutoTokenizer.from_pretrained(folder)
    for prompt, choice in zip(PROMPTS, reply.choices, strict=True):
        tokens = prompt + [257] * max_tokens
        expected = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach()
        ours = choice.logprobs
        assert ours.token_logprobs[0] is None and ours.top_logprobs[0] is None
        chosen = expected[range(len(expected)), tokens[1:]].tolist()
        assert ours.token_logprobs[1:] == pytest.approx(chosen, abs=2e-4)
        best = [max(top.values()) for top in ours.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=2e-4)
        assert choice.text == tokenizer.decode(prompt)
    assert reply.usage.completion_tokens == 3 * max_tokens


def test_echo_gives_the_prompt_before_the_reply_streamed_or_not(client):
    options = {"logit_bias": ENDLESS, "max_tokens": 4}
    text = "Héllo " + client.complete("Héllo ", **options).choices[0].text
    assert client.complete("Héllo ", echo=True, **options).choices[0].text == text
    chunks = [c.choices[0] for c in client.complete("Héllo ", echo=True, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == text


def test_sampling_defaults_come_from_the_generation_config(client, folder):
    def text(**options):
        body = {"prompt": PROMPTS[2], "max_tokens": 30, "seed": 1, "logit_bias": ENDLESS}
        return client.call("/v1/completions", body | options)[1]["choices"][0]["text"]

    assert text() == text(**SAMPLING)
    assert text() not in (text(min_p=0), text(repetition_penalty=1), text(temperature=2))
    assert client.get("/config")["temperature"] == 0.6
    banned = list(map(int, ENDLESS))
    theirs = with_transformers(folder).generate(
        torch.tensor([PROMPTS[2]]), do_sample=False, max_new_tokens=30, suppress_tokens=banned
    )
    assert text(temperature=0) == AutoTokenizer.from_pretrained(folder).decode(theirs[0, 7:])


def test_replies_in_one_batch_follow_their_own_schemas(client):
    def ask(most):
        schema = {"type": "array", "items": {"enum": [most]}, "minItems": most, "maxItems": most}
        wanted = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
        reply = client.complete("Hi", max_tokens=400, extra_body={"response_format": wanted})
        jsonschema.validate(json.loads(reply.choices[0].text), schema)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, [1, 2, 3]))
    impossible = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": []}}}
    with pytest.raises(openai.BadRequestError, match="Unsatisfiable"):
        client.complete("Hi", extra_body={"response_format": impossible})


def test_a_hybrid_reuses_a_turn_whose_end_the_template_rewrites(client):
    chat, before = [{"role": "user", "content": "A long question. " * 9}], 0
    for _ in range(3):
        reply = client.chat(chat, max_tokens=3, logprobs=True, logit_bias=ENDLESS)
        assert reply.usage.prompt_tokens_details.cached_tokens >= before - 32
        asked, before = list(chat), reply.usage.prompt_tokens
        chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?" * 9}]
    stranger = client.openai.with_options(api_key="another")
    cold = stranger.chat.completions.create(
        model="", messages=asked, max_tokens=3, temperature=0, logprobs=True, logit_bias=ENDLESS
    )
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    ours, theirs = ([x.logprob for x in r.choices[0].logprobs.content] for r in (reply, cold))
    assert ours == pytest.approx(theirs, abs=2e-4)


def test_a_reply_in_several_legs_is_the_same(client, folder, monkeypatch):
    monkeypatch.setattr(dispatcher, "LEG_TOKENS", 4)
    cases = [(PROMPTS[2], greedy_reply(with_transformers(folder), PROMPTS[2], n)) for n in (8, 13)]
    check_replies(client, folder, cases, concurrent=True, extra_body={"repetition_penalty": 1})
