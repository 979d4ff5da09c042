"""Real clients run a tool loop against scripted models, split over two ranks.

ALL_FAULTS=1 runs every template, where CI runs two.
"""

import asyncio
import contextlib
import json

import anthropic
import openai
import pytest

from mlxcluster.lm.replies import tool_call
from tests.support import LIGHT_BACKEND, scripted
from tests.support.matrices import ALL_FAULTS
from tests.support.scripted import CUES, FAMILIES, TEMPLATES, written
from tests.support.serving import events_of, serving

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="TRL needs Python 3.11")

KEY = "sesame"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS}
NOTHING = {"type": "object", "additionalProperties": False}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "The forecast.", "input_schema": PARAMETERS}]
ASKED = [{"city": 'São "Paulo"', "days": 2}, {"city": "12345"}]
THOUGHTS, ANSWER = ["I should look.", "Now I know."], "It is mild. ☀"
QUESTION = {"role": "user", "content": "Weather?"}
RESULT = f"18 degrees {CUES[0]}"  # With this in its prompt, a model answers.


@contextlib.contextmanager
def scripted_server(name, folder):
    """Its `asked` and `thoughts` are as much of the script as the template has a place for."""
    asked = ASKED[:1] if name in ("llama3_1", "gptoss") else ASKED
    calls = [tool_call(f"call0000{i}", "weather", each) for i, each in enumerate(asked)]
    turns = [{"content": "", "tool_calls": calls}, {"content": ANSWER}]
    scripts = [
        written(name, turn | {"reasoning_content": thought}, CHAT_TOOLS)
        for turn, thought in zip(turns, THOUGHTS, strict=True)
    ]
    model = scripted.scripted(TEMPLATES[name].read_text("utf-8"), scripts, folder)
    with serving(model, f"{LIGHT_BACKEND},torch", api_key=(KEY,), context=4096) as client:
        client.name, client.asked = name, asked
        client.thoughts = [x if x in y else "" for x, y in zip(THOUGHTS, scripts, strict=True)]
        with anthropic.Anthropic(base_url=client.url, api_key=KEY, max_retries=0) as other:
            client.anthropic = other
            yield client


@pytest.fixture(scope="module", params=FAMILIES if ALL_FAULTS else ["qwen3_5_think", "gptoss"])
def client(request, tmp_path_factory):
    with scripted_server(request.param, tmp_path_factory.mktemp("model")) as client:
        yield client


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_completions_run_a_tool_loop(client, streamed):
    def ask(messages):
        options = {"model": "any", "messages": messages, "tools": CHAT_TOOLS}
        if not streamed:
            return client.openai.chat.completions.create(**options).choices[0], None
        with client.openai.chat.completions.stream(**options) as stream:
            pieces = sum(x.type == "tool_calls.function.arguments.delta" for x in stream)
            return stream.get_final_completion().choices[0], pieces

    first, pieces = ask([QUESTION])
    calls = first.message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == client.asked
    assert {call.function.name for call in calls} == {"weather"}
    assert len({call.id for call in calls}) == len(calls)
    assert first.finish_reason == "tool_calls" and not first.message.content
    assert getattr(first.message, "reasoning_content", "") == client.thoughts[0]
    assert not streamed or pieces > 4

    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    second, _ = ask([QUESTION, first.message, *results])
    assert (second.message.content, second.finish_reason) == (ANSWER, "stop")
    assert getattr(second.message, "reasoning_content", "") == client.thoughts[1]


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_run_a_tool_loop(client, streamed):
    def ask(items):
        options = {"model": "any", "input": items, "tools": RESPONSES_TOOLS}
        if not streamed:
            return client.openai.responses.create(**options)
        with client.openai.responses.stream(**options) as stream:
            events = list(stream)
            response = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
        texts = (x.arguments if "call" in x.type else x.content[0].text for x in response.output)
        assert deltas == "".join(texts)
        return response

    first = ask("Weather?")
    calls = [item for item in first.output if item.type == "function_call"]
    assert [json.loads(call.arguments) for call in calls] == client.asked
    thoughts = [item.content[0].text for item in first.output if item.type == "reasoning"]
    assert "".join(thoughts) == client.thoughts[0]
    assert (first.usage.output_tokens_details.reasoning_tokens > 0) == bool(thoughts)

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        for call in calls
    ]
    second = ask([QUESTION, *first.output, *results])
    assert (second.output_text, second.status) == (ANSWER, "completed")
    assert second.usage.input_tokens == _by_transformers(client, client.thoughts[0])


def _by_transformers(client, thought):
    """The length of the second prompt."""
    calls = [tool_call(str(i), "weather", each) for i, each in enumerate(client.asked)]
    turn = {"content": "", "tool_calls": calls, "reasoning_content": thought, "thinking": thought}
    results = [{"role": "tool", "tool_call_id": x["id"], "content": RESULT} for x in calls]
    chat = [QUESTION, {"role": "assistant", **turn}, *results]
    text = scripted.render(client.name, chat, CHAT_TOOLS, add_generation_prompt=True)
    return client.complete(text, max_tokens=1).usage.prompt_tokens


def test_every_response_and_event_has_the_fields_that_openai_declares(client):
    import pydantic
    from openai.types.responses import Response, ResponseStreamEvent

    key = {"Authorization": f"Bearer {KEY}"}
    event = pydantic.TypeAdapter(ResponseStreamEvent)
    for text in ("Weather?", RESULT):
        body = {"input": text, "tools": RESPONSES_TOOLS}
        Response.model_validate(client.call("/v1/responses", body, **key)[1])
        with client.open("/v1/responses", body | {"stream": True}, **key) as response:
            lines = response.read().decode().split("\n\n")[:-1]
        for name, data in (line.split("\ndata: ") for line in lines):
            assert f"event: {event.validate_json(data).type}" == name


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("streamed", [False, True])
def test_messages_run_a_tool_loop(client, streamed, display):
    options = {"model": "claude", "tools": ANTHROPIC_TOOLS}
    options["thinking"] = {"type": "adaptive", "display": display}

    def ask(messages):
        if not streamed:
            return client.anthropic.messages.create(messages=messages, max_tokens=9000, **options)
        with client.anthropic.messages.stream(messages=messages, max_tokens=9000, **options) as x:
            return x.get_final_message()

    first = ask([QUESTION])
    calls = [block for block in first.content if block.type == "tool_use"]
    assert ([call.input for call in calls], first.stop_reason) == (client.asked, "tool_use")
    thought = "".join(block.thinking for block in first.content if block.type == "thinking")
    assert thought == ("" if display == "omitted" else client.thoughts[0])

    results = [{"type": "tool_result", "tool_use_id": x.id, "content": RESULT} for x in calls]
    chat = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = ask(chat)
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    counted = client.anthropic.messages.count_tokens(messages=chat, **options).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert counted == _by_transformers(client, client.thoughts[0])


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_runs_a_tool_loop(client, api):
    import agents

    agents.set_tracing_disabled(True)
    heard = []

    @agents.function_tool(strict_mode=False)  # A grammar would not let a script be spelled so.
    def weather(city: str, days: int = 0) -> str:
        """The forecast."""
        heard.append({"city": city, "days": days} if days else {"city": city})
        return RESULT

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key=KEY) as connection:
            model = getattr(agents, api)("any", connection)
            agent = agents.Agent("Forecaster", instructions="Help.", tools=[weather], model=model)
            whole = await agents.Runner.run(agent, "Weather?")
            streamed = agents.Runner.run_streamed(agent, "Weather?")
            async for _ in streamed.stream_events():
                pass
            return whole.final_output, streamed.final_output

    assert asyncio.run(run()) == (ANSWER, ANSWER)
    assert sorted(map(str, heard)) == sorted(map(str, 2 * client.asked))


def test_a_call_that_is_cut_off_is_content_and_says_so(client):
    whole = client.chat([QUESTION], tools=CHAT_TOOLS, max_tokens=200, logprobs=True)
    tokens = [each.token for each in whole.choices[0].logprobs.content]
    most = next(n for n in range(len(tokens)) if "Paul" in "".join(tokens[:n]))

    [choice] = client.chat([QUESTION], tools=CHAT_TOOLS, max_tokens=most).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert "Paul" in choice.message.content
    options = {"model": "any", "input": "?", "tools": RESPONSES_TOOLS, "max_output_tokens": most}
    *_, last = client.openai.responses.create(**options, stream=True)
    assert (last.type, last.response.output_text) == ("response.incomplete", choice.message.content)
    assert [x.status for x in last.response.output if x.type == "function_call"] == ["incomplete"]
    options = {"model": "any", "messages": [QUESTION], "tools": ANTHROPIC_TOOLS, "max_tokens": most}
    message = client.anthropic.messages.create(**options)
    assert (message.stop_reason, message.content[-1].text) == ("max_tokens", choice.message.content)

    # A client sends back what it was streamed of that call.
    [broken] = [x for x in last.response.output if x.type == "function_call"]
    result = {"type": "function_call_output", "call_id": broken.call_id, "output": RESULT}
    again = client.openai.responses.create(model="any", input=[QUESTION, broken, result])
    assert again.output_text == ANSWER


def test_a_request_can_limit_the_calls(client):
    def ask(**options):
        return client.chat([QUESTION], tools=CHAT_TOOLS, max_tokens=200, **options)

    [choice] = ask(parallel_tool_calls=False).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")
    none = ask(tool_choice="none")
    assert not none.choices[0].message.tool_calls
    assert none.usage.prompt_tokens == client.chat([QUESTION]).usage.prompt_tokens


def test_a_stop_string_ends_the_content_but_not_the_reasoning(client):
    options = {"model": "any", "max_tokens": 99, "stop_sequences": ["know", "mild"]}
    message = client.anthropic.messages.create(
        messages=[{"role": "user", "content": RESULT}], **options
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "mild")
    assert message.content[-1].text == "It is "


def test_the_chat_route_streams_reasoning_apart(client):
    with client.open("/chat", {"text": RESULT}, **{"x-api-key": KEY}) as response:
        events = list(events_of(response))
    assert "".join(event.get("reasoning", "") for event in events) == client.thoughts[1]
    assert "".join(event["token"] for event in events) == events[-1]["full_text"] == ANSWER
    assert events[-1]["full_reasoning"] == client.thoughts[1]


def test_codex_gets_its_calls_with_their_namespace(client):
    """The model calls `weather`, which is here a custom tool with no `input`."""
    tools = [
        {"type": "namespace", "name": "goals", "description": ".", "tools": RESPONSES_TOOLS},
        {"type": "custom", "name": "weather", "format": {"type": "text"}},
    ]
    response = client.openai.responses.create(model="any", input="?", tools=tools)
    assert json.loads(response.output[-len(client.asked)].input) == client.asked[0]
    forced = client.openai.responses.create(
        model="any",
        input="?",
        tools=[tools[0] | {"tools": [{"type": "function", "name": "now", "parameters": NOTHING}]}],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
        temperature=0,
    )
    [call] = forced.output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("goals", "now", {})


def test_a_wrong_key_is_refused_in_anthropics_shape(client):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.anthropic.with_options(api_key="wrong").messages.create(
            model="any", max_tokens=1, messages=[QUESTION]
        )
    assert refusal.value.body["error"]["type"] == "authentication_error"
