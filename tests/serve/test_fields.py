"""A known field is obeyed or refused. The model is random, so only the server can obey one."""

import json
import typing

import anthropic.types.beta.message_create_params
import jsonschema
import openai.types.chat.completion_create_params
import openai.types.completion_create_params
import openai.types.responses.response_create_params
import pytest

from mlxcluster.serve.http.apis import chat_completions, completions, parts
from mlxcluster.serve.http.apis.messages_request import MessagesBody
from mlxcluster.serve.http.apis.responses_request import ResponsesBody
from tests.support import tiny_models
from tests.support.serving import ENDLESS, events_of, serving

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    "/v1/completions": {"prompt": "Hello"},
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO},
}
UNTHINKING = {"enable_thinking": False}
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "hot": {"type": "boolean"}},
    "required": ["unit", "hot"],
    "additionalProperties": False,
}
TOOLS = [{"name": name, "parameters": SCHEMA} for name in ("f", "g")]
CHAT_TOOLS = [{"type": "function", "function": tool} for tool in TOOLS]
TEMPLATE = tiny_models.TOOL_TEMPLATE + (
    "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
)
# Billing, caching, storage and routing, and what applies only to fields that are refused.
NO_EFFECT = """
access_programs background_options betas billing_policy cache_control diagnostics fallbacks
fallback_credit_token image inference_geo max_tool_calls metadata prediction prompt_cache_key
prompt_cache_options prompt_cache_retention safety_identifier server_timeout_minutes service_tier
speed storage_routing store stream_options truncation user user_profile_id workspace_id
"""


@pytest.fixture(scope="module")
def client(tiny):
    with serving(tiny("llama"), chat_template=TEMPLATE) as client:
        yield client


def post(client, path, **fields):
    usual = {"max_tokens": 100, "seed": 0} | ({} if "prompt" in BODIES[path] else UNTHINKING)
    return client.call(path, BODIES[path] | usual | fields)


OFFICIAL = [
    openai.types.completion_create_params.CompletionCreateParamsNonStreaming,
    openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming,
    openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming,
    anthropic.types.beta.message_create_params.MessageCreateParamsNonStreaming,
]
OURS = [completions._TextBody, chat_completions._Body, ResponsesBody, MessagesBody]


@pytest.mark.parametrize(("path", "ours"), list(zip(BODIES, OURS, strict=True)), ids=list(BODIES))
def test_no_field_of_any_official_api_is_passed_over(client, path, ours):
    known = {name for params in OFFICIAL for name in typing.get_type_hints(params)}
    for name in known - {*NO_EFFECT.split(), *ours.model_fields}:
        status, answer = post(client, path, **{name: {"asks for": "something"}})
        assert status == 400 and name in answer["error"]["message"], name


def _function(**fields):
    return {"tools": [{"type": "function", "name": "f", **fields}]}


def _result(content, **fields):
    block = {"type": "tool_result", "tool_use_id": "x", "content": content, **fields}
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"tool_choice": "required"}, "no tool"),
        (CHAT, {"tools": 2 * CHAT_TOOLS}, "Two tools"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
        (CHAT, {"tools": [{"function": {"name": "a b"}}]}, "tools.0.function.name"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": {"\ud83d": 1}}}]}, "surrogate"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "h"}}}, "names h"),
        (CHAT, {"chat_template_kwargs": {"dates": True}}, "no variable 'dates'"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "no variable 'messages'"),
        (CHAT, {"continue_final_message": True}, "assistant's text"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {"type": 1}}}, "schema"),
        (RESPONSES, {"tools": [{"type": "web_search", "external_web_access": False}]}, "disabled"),
        (RESPONSES, _function(type="custom", format={"type": "grammar"}), "grammar"),
        (RESPONSES, _function(defer_loading=True), "defer_loading"),
        (RESPONSES, _function(allowed_callers=["programmatic"]), "direct calls"),
        (RESPONSES, _function(**{"async": True}), "async"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "text"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "verbosity"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        (MESSAGES, _result([{"type": "image"}]), "'image'"),
        (MESSAGES, _result("", status="running"), "status"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "x"}]}, "tools.0.type"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits"),
        (MESSAGES, {"system": "a" * 600}, "prompt is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_obeyed_is_refused(client, path, fields, words):
    status, answer = post(client, path, **fields)
    assert status == 400 and words in answer["error"]["message"]


def test_each_api_holds_a_reply_to_a_schema(client):
    named = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    format_ = {"type": "json_schema", "schema": SCHEMA}
    texts = {
        post(client, CHAT, response_format=named)[1]["choices"][0]["message"]["content"],
        post(client, RESPONSES, text={"format": format_})[1]["output"][-1]["content"][0]["text"],
        post(client, MESSAGES, output_config={"format": format_})[1]["content"][-1]["text"],
    }
    [text] = texts
    jsonschema.validate(json.loads(text), SCHEMA)


def test_each_api_forces_the_call_that_it_names(client):
    choice = {"type": "function", "function": {"name": "g"}}
    [chat] = post(client, CHAT, tools=CHAT_TOOLS[1:], tool_choice=choice)[1]["choices"]
    [call] = chat["message"]["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert (chat["finish_reason"], call["function"]["name"]) == ("tool_calls", "g")
    jsonschema.validate(arguments, SCHEMA)

    tools = [{"type": "function", **TOOLS[1]}]
    choice = {"type": "function", "name": "g"}
    item = post(client, RESPONSES, tools=tools, tool_choice=choice)[1]["output"][-1]
    assert json.loads(item["arguments"]) == arguments
    tools = [{"name": "g", "input_schema": SCHEMA}]
    message = post(client, MESSAGES, tools=tools, tool_choice={"type": "tool", "name": "g"})[1]
    assert (message["content"][-1]["input"], message["stop_reason"]) == (arguments, "tool_use")


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": True},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_effort": "high"},
    ],
)
def test_reasoning_can_be_turned_on(client, fields):
    plain = client.chat(HELLO, logit_bias=ENDLESS)
    thoughtful = client.chat(HELLO, logit_bias=ENDLESS, extra_body=fields)
    assert thoughtful.usage.prompt_tokens == plain.usage.prompt_tokens + len("<think>")
    message = thoughtful.choices[0].message
    assert message.reasoning_content and not message.content


def test_a_final_message_is_continued(client):
    chat = [*HELLO, {"role": "assistant", "content": "Well, "}]
    prompt = "<|im_start|>user:Hello<|im_end|><|im_start|>assistant:Well, "
    expected = client.complete(prompt, logit_bias=ENDLESS).choices[0].text
    reply = client.chat(chat, logit_bias=ENDLESS, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == expected
    greedy = {"temperature": 0, "max_tokens": 12, "logit_bias": ENDLESS}
    assert post(client, MESSAGES, messages=chat, **greedy)[1]["content"][0]["text"] == expected


def test_claude_code_is_shown_only_what_is_for_the_model(client):
    def count(**fields):
        return client.call(f"{MESSAGES}/count_tokens", {"messages": HELLO} | fields)[1]

    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    tool = {"name": "f", "input_schema": {}}
    deferred = [tool | {"defer_loading": True}]
    assert count(system=[billing], tools=deferred) == count()
    loaded = _result([{"type": "tool_reference", "tool_name": "f"}])
    assert count(tools=deferred, **loaded) == count(tools=[tool], **loaded) != count(**loaded)
    assert count(**_result("No", status="failed")) == count(**_result("Error: No"))


def test_codex_has_all_of_its_tools_and_calls_shown(client):
    def count(**fields):
        return post(client, RESPONSES, max_tokens=1, **fields)[1]["usage"]["input_tokens"]

    namespace = {"type": "namespace", "name": "n", "description": "All.", **_function()}
    assert count(tools=[namespace]) == count(**_function(name="n__f", description="All."))
    assert count(**_function(output_schema={"type": "string"})) > count(**_function())
    misnamed = {"type": "function_call", "call_id": "x", "name": "read file", "arguments": "{}"}
    assert count(input=[*HELLO, misnamed]) > count()


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_client_that_hangs_up_frees_its_slot(client, monkeypatch, path):
    monkeypatch.setattr(client, "pause_s", 0.05)
    body = BODIES[path] | {"max_tokens": 400, "logit_bias": ENDLESS, "stream": True}
    with client.open(path, body) as response:
        next(event for event in events_of(response) if "delta" in event)
    client.wait_until_idle()


def test_a_silent_stream_is_kept_alive(client, monkeypatch):
    monkeypatch.setattr(parts, "PING_EVERY_S", 0.01)
    monkeypatch.setattr(client, "pause_s", 0.05)
    events = client.events(MESSAGES, {"messages": HELLO, "max_tokens": 1, "stream": True})
    assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
    assert events[-1]["type"] == "message_stop"
