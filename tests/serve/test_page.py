"""The chat page and the evaluator's report, in Chromium."""

import base64
import json
import re
import shutil

import pytest

from evaluation.report import write_report
from tests.support import ROOT, needs, needs_program
from tests.support.scripted import CUES, scripted
from tests.support.serving import serving
from tests.support.tiny_models import CHAT_TEMPLATE

# The shell takes half of the whole browser's time.
CHROMIUM = "chromium-headless-shell" if shutil.which("chromium-headless-shell") else "chromium"
pytestmark = [needs("playwright"), needs("peft"), needs_program(CHROMIUM)]

ANSWER = (
    "# Plan\n\n**Bold** 語🙂 and `code`\n\n1. one\n2. two\n\n```py\nprint('<b>')\n```\n\n"
    "|a|b|\n|-|-|\n|1|2|\n\n<img src=x onerror=alert(1)>\n\n"
    "[bad](javascript:alert(1)) ![far](http://localhost:1/x.png)"
)
REASONED = "<think>Six times four.</think>It is 24: <tool_call>{}</tool_call>"
KEY, CONTEXT = "sesame", 512
PHONE = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(CHROMIUM))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A new adapter changes nothing, so all models follow the same scripts."""
    import peft
    from transformers import AutoModelForCausalLM

    base, adapter = (tmp_path_factory.mktemp(name) for name in ("base", "adapter"))
    model = AutoModelForCausalLM.from_pretrained(scripted(CHAT_TEMPLATE, [ANSWER, REASONED], base))
    peft.get_peft_model(model, peft.LoraConfig(r=1)).save_pretrained(adapter)
    config = base / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"temperature": 0.35}))
    with serving(adapter, adapter=(f"other={adapter}",), api_key=(KEY,), context=CONTEXT) as client:
        client.model = str(adapter)
        yield client


@pytest.fixture
def client(shared):
    yield shared
    shared.pause_s = 0


@pytest.fixture
def visit(browser, client, expect):
    """Opens the page. It must raise nothing, run no dialog and call nobody else.

    `stored` is what the browser holds, and `beside` a page whose browser this is another tab of.
    """
    troubles, contexts = [], []

    def new_context(stored, options):
        items = [{"name": name, "value": json.dumps(value)} for name, value in stored.items()]
        items.append({"name": "mlxcluster.chat.torn", "value": "{"})
        state = {"origins": [{"origin": client.url, "localStorage": items}]}
        contexts.append(browser.new_context(storage_state=state, **options))
        return contexts[-1]

    def on_dialog(dialog):
        if dialog.type != "confirm":
            troubles.append(dialog.message)
        dialog.accept()

    def visit(stored=None, beside=None, **options):
        context = beside.context if beside else new_context(stored or settings(), options)
        page = context.new_page()
        page.on("pageerror", lambda error: troubles.append(error.message))
        page.on("request", lambda r: r.url.startswith(client.url) or troubles.append(r.url))
        page.on("dialog", on_dialog)
        page.goto(beside.url if beside else client.url)
        page.locator(".status.ready, [type=password]").wait_for()
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not troubles


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


def items(values):
    return {f"mlxcluster.{name}": {"format": 2, "value": value} for name, value in values.items()}


def settings(**chosen):
    """Unless chosen otherwise, one model answers, with "# P"."""
    chosen = {"key": KEY, "compare": False, "maxTokens": 1, **chosen}
    return items({f"setting.{name}": value for name, value in chosen.items()})


def fixture(name):
    return json.loads((ROOT / "tests/fixtures" / name).read_text("utf-8"))


def start(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def sent_by(page, action):
    """The bodies of the requests that an action makes, once they have ended."""
    bodies = []
    page.on("request", note := lambda r: r.post_data and bodies.append(r.post_data_json))
    with page.expect_request("**/chat"):
        action()
    page.locator("[role=log][aria-busy=false]").wait_for()
    page.remove_listener("request", note)
    return sorted(bodies, key=lambda body: body["model"] != "base")


def say(page, text):
    return sent_by(page, lambda: start(page, text))


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_a_reply_is_markdown_and_never_html(visit, expect):
    page = visit(settings(maxTokens=None))
    say(page, "<i>Hi</i>")
    reply = page.locator("article")
    expect(reply.locator("footer")).to_contain_text("tokens/s")
    shown = {tag: reply.locator(tag).all_inner_texts() for tag in ("h2", "strong", "li", "pre")}
    assert shown == {
        "h2": ["Plan"],
        "strong": ["Bold"],
        "li": ["one", "two"],
        "pre": ["print('<b>')"],
    }
    assert reply.locator("td").all_inner_texts() == ["1", "2"]
    assert "語🙂" in reply.inner_text() and "<img src=x onerror" in reply.inner_text()
    assert reply.locator("a").all_inner_texts() == ["far"]
    assert page.locator("img, i, article b").count() == 0
    expect(page.get_by_label("Fleet", exact=True).locator("li").last).to_contain_text("layer")
    page.get_by_label("Raw text").click()
    assert reply.locator("pre").inner_text() == ANSWER


def test_reasoning_is_folded_as_it_streams_and_is_kept(visit, client, expect):
    page, client.pause_s = visit(settings(maxTokens=None)), 0.1
    thought, answer = page.locator("details .markdown"), page.locator("article > .markdown")
    start(page, CUES[0])
    expect(page.locator("summary")).to_have_text("Reasoning…")
    expect(page.locator("article > .hint")).to_contain_text(client.model)
    client.pause_s = 0
    expect(page.locator("article.done summary")).to_have_text("Reasoning")
    page.reload()
    expect(answer).to_have_text("It is 24: <tool_call>{}</tool_call>")
    expect(thought).to_be_hidden()
    page.locator("summary").click()
    assert thought.inner_text() == "Six times four."


PLAIN = [
    *["2*3*4 = 24", "2**3 + 4**5", "a*b + c*d", "(a+b)*(c+d)*(e)", "长*宽*高", "$a^*$ or $b^*$"],
    *["src/*/x/*.py", "*.py or *.*", "COUNT(*) or SUM(*)", '"*" or "*"'],
    *["5~10 and 20~30", "~5 to 6~", "__init__.py", "call __init__ or _private_"],
    *["[Answer]: 42", "See [1].\n[1]: Knuth", '[a](http://b "title")', "f[i](x)"],
    *[r"\(x\) in C:\*.txt or \\host", "ls \\\n-l", "&amp; &lt;", "a  b", "<think>a</think>"],
    *[
        "def f():\n    return 1",
        "42.",
        "-",
        "#",
        "# C #",
        ">= 5",
        ">>> 1 + 1",
        "1 + 1\n=====",
        "a|b\n-|-\n1|2|3",
    ],
]
MARKED = {
    "**2*3*4 = 24**": "2*3*4 = 24",
    "*a*, (**b**) and ~~c~~.": "a, (b) and c.",
    "这是**重点**内容": "这是重点内容",
    "> a": "a",
}


def test_what_only_looks_like_markdown_keeps_every_character(visit, expect):
    lists = "3) a\n7) b\n\n+ 5"
    stored = {}
    for at, text in enumerate([*PLAIN, *MARKED, lists]):
        own = {"id": str(at), "at": at, "text": text}
        stored[f"prompt.{at}"] = own | {"chat": "1"}
        stored[f"reply.{at}"] = own | {"prompt": str(at), "column": "chosen", "reasoning": ""}
    page = visit(settings() | items(stored))
    page.locator("nav a").click()
    expect(page.locator("article li")).to_have_count(3)
    assert page.locator(".markdown").all_inner_texts()[:-1] == [*PLAIN, *MARKED.values()]
    markers = "items => items.map(item => getComputedStyle(item).listStyleType)"
    assert page.locator("article li").evaluate_all(markers) == ['"3) "', '"7) "', '"+ "']


def test_stop_frees_the_slot_and_only_chosen_settings_are_sent(visit, client, expect):
    page, client.pause_s = visit(settings(maxTokens=None)), 0.05
    with page.expect_request("**/chat") as request:
        start(page, "Hi")
    left_to_the_server = ("temperature", "top_p", "top_k", "max_tokens")
    assert {request.value.post_data_json[name] for name in left_to_the_server} == {None}
    expect(page.get_by_label("Temperature")).to_have_value("0.35")
    expect(page.locator("article h2")).to_have_text("Plan")
    page.keyboard.press("Escape")
    expect(page.locator("article footer")).to_have_text("Stopped")
    client.wait_until_idle()

    client.pause_s = 0
    for label, value in {"Temperature": "0", "Top k": "5", "Max tokens": "3"}.items():
        page.get_by_label(label).fill(value)
    [body] = sent_by(page, page.get_by_label("Retry").click)
    assert (body["temperature"], body["top_k"], contents(body)) == (0, 5, ["Hi"])
    expect(page.locator("article footer")).to_contain_text("cut off")


def test_retry_loses_no_reply(visit, client, expect):
    page = visit(settings(compare=True))
    replies, retry = page.locator("article .markdown"), page.get_by_label("Retry").last
    say(page, "Hi")
    page.context.set_offline(True)
    sent_by(page, retry.click)
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    page.context.set_offline(False)
    page.reload()
    expect(replies).to_have_text(["P", "P"])

    page.get_by_label("Max tokens").fill("2")
    [body] = sent_by(page, retry.click)
    assert body["model"] == client.model
    expect(replies).to_have_text(["P", "Plan"])
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("Earlier reply").click()
    assert contents(say(page, "More")[1]) == ["Hi", "# P", "More"]


def test_each_chat_keeps_its_draft(visit, expect):
    page = visit()
    box = page.get_by_label("Message")
    say(page, "Hi")
    box.fill("One")
    page.get_by_label("New chat").click()
    expect(box).to_have_value("")
    box.fill("Two")
    page.reload()
    expect(box).to_have_value("Two")
    page.get_by_role("link", name="Hi").click()
    expect(box).to_have_value("One")

    page.evaluate("localStorage.removeItem('mlxcluster.setting.key')")
    page.reload()
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(box).to_have_value("One")
    page.get_by_role("link", name="Draft: Two").click()
    expect(box).to_have_value("Two")


def test_two_tabs_keep_each_others_turns_and_settings(visit, client, expect):
    one = visit(settings(maxTokens=None))
    two = visit(beside=one)
    client.pause_s = 0.05
    start(one, "A")
    expect(two.locator("article h2")).to_have_text("Plan")
    two.get_by_label("Max tokens").fill("1")
    start(two, "B")
    one.get_by_label("Seed").fill("7")
    client.pause_s = 0
    for page in (one, two):
        expect(page.locator("article.done")).to_have_count(2)
    for page in (one, two):
        page.reload()
        expect(page.get_by_label("Seed")).to_have_value("7")
        expect(page.get_by_label("Max tokens")).to_have_value("1")
    assert contents(say(one, "C")[0]) == ["A", ANSWER, "B", "# P", "C"]

    one.get_by_label("Max tokens").fill("")
    client.pause_s = 0.5  # So that only a cancelled reply leaves the server idle in time.
    start(one, "D")
    expect(two.locator("article")).to_have_count(4)
    two.get_by_label("Delete").click()
    client.wait_until_idle()
    assert not [name for name in one.evaluate("Object.keys(localStorage)") if "reply" in name]


FILL_STORAGE = """() => {
  let text = "";
  for (let size = 1 << 23; size; size >>= 1)
    try {
      localStorage.setItem("filler", text + "x".repeat(size));
      text += "x".repeat(size);
    } catch {}
}"""


def test_what_a_full_storage_refused_is_saved_once_there_is_room(visit, expect):
    old = {"id": "0", "chat": "0", "at": 0, "text": "Old" + " " * 5000}
    page = visit(settings() | items({"prompt.0": old}))
    page.evaluate(FILL_STORAGE)
    say(page, "New")
    page.get_by_label("Message").fill("Draft")
    page.get_by_label("Seed").fill("7")
    expect(page.get_by_role("status")).to_contain_text("cannot keep")
    page.get_by_label("Delete").last.click()
    expect(page.get_by_role("status")).to_have_count(0)
    page.reload()
    expect(page.locator("nav a, .prompt, .markdown")).to_have_text(["New", "New", "P"])
    expect(page.get_by_label("Message")).to_have_value("Draft")
    expect(page.get_by_label("Seed")).to_have_value("7")


def test_a_double_click_sends_once(visit, client, expect):
    page, client.pause_s = visit(), 0.2
    page.get_by_label("Message").fill("Hi")
    assert len(sent_by(page, lambda: page.get_by_label("Send").dblclick(delay=20))) == 1
    expect(page.locator("article footer")).to_contain_text("1 token")


def test_what_is_shown_is_what_is_sent(visit, expect):
    page = visit()

    def fail(text):
        page.context.set_offline(True)
        say(page, text)
        page.context.set_offline(False)

    fail("A")
    assert contents(say(page, "B")[0]) == ["A\n\nB"]
    fail("x" * CONTEXT)
    say(page, "C")
    expect(page.get_by_role("alert").last).to_contain_text(f"The context holds {CONTEXT} tokens")
    expect(page.get_by_role("alert").last).not_to_contain_text("ask")
    expect(page.locator(".left-out")).to_have_text(["x" * CONTEXT, "C"])
    assert contents(say(page, "D")[0]) == ["A\n\nB", "# P", "D"]


def test_each_reply_keeps_its_model(visit, client, expect):
    page = visit()
    say(page, "A")
    page.get_by_label("Compare with base").check()
    base, trained = say(page, "B")
    assert (base["model"], contents(base)) == ("base", ["A\n\nB"])
    assert (trained["model"], contents(trained)) == (client.model, ["A", "# P", "B"])
    assert base["seed"] == trained["seed"] is not None
    page.get_by_label("Model", exact=True).select_option("base")
    assert [body["model"] for body in say(page, "C")] == ["base"]
    page.get_by_label("Model", exact=True).select_option("other")
    assert [body["model"] for body in say(page, "D")] == ["base", "other"]
    page.reload()
    origins = page.locator("article > .hint")
    expect(origins).to_contain_text([client.model, "base", client.model, "base", "base", "other"])
    expect(origins.nth(1)).to_contain_text("another model")


def test_max_tokens_is_bounded_and_the_most_gets_a_reply(visit, expect):
    page = visit(settings(maxTokens=0))
    field = page.get_by_label("Max tokens")
    expect(field).to_have_value("")
    field.fill("0")
    expect(field).to_have_value("1")
    field.fill(str(CONTEXT))
    expect(field).to_have_value(str(CONTEXT - 1))
    say(page, "x" * (CONTEXT - 30))
    expect(page.locator("article footer")).to_contain_text("cut off")


def test_a_chat_of_format_1_goes_on_and_can_be_deleted(visit, expect):
    page = visit(fixture("chat-1/local_storage.json") | items({"setting.key": KEY}))
    page.get_by_role("link", name="An old question").click()
    body = say(page, "More")[1]
    assert contents(body) == ["Be brief.", "An old question", "An old answer", "More"]
    assert body["max_tokens"] == 8
    page.keyboard.press("Control+Shift+O")
    expect(page.locator("article")).to_have_count(0)
    say(page, "A new one")
    page.reload()
    expect(page.locator("nav a")).to_have_text(["A new one", "An old question"])
    page.get_by_label("Delete").last.click()
    page.reload()
    expect(page.locator("nav a")).to_have_text(["A new one"])


def test_the_comparisons_and_settings_of_format_1_open_whole(visit, expect):
    page = visit(fixture("chat-1/compared.json"))
    page.locator("nav a").click()
    expect(page.locator(".prompt")).to_have_text(["Both", "Long " * 110, "One 語"])
    expect(page.locator("article")).to_contain_text(["Base", "Trained", "context holds", "136.2"])
    expect(page.locator("article h2")).to_have_text(["Plan"] * 3)
    expect(page.get_by_label("Theme")).to_have_value("dark")
    [body] = say(page, "More")
    assert contents(body) == ["Be brief.", "Both", "# Plan", "One 語", "# Plan", "More"]
    chosen = {"temperature": None, "top_p": 0.5, "top_k": 5, "max_tokens": 6, "seed": 7}
    assert {name: body[name] for name in chosen} == chosen


def test_a_chat_of_format_2_keeps_its_names_under_another_model(visit, client, expect):
    page = visit(fixture("chat-2/local_storage.json"))
    page.locator("nav a").click()
    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.locator("article > .markdown")).to_have_text(["Of the base", "First try"])
    body = say(page, "More")[1]
    assert (body["model"], body["temperature"]) == (client.model, 0.7)
    answer = {"role": "assistant", "content": "First try", "reasoning_content": "A thought"}
    assert body["messages"][1] == answer
    origin = page.locator("article > .hint").nth(1)
    expect(origin).to_have_text("runs/tldr · step-000040")
    page.get_by_label("Later reply").click()
    expect(origin).to_have_text("runs/tldr · step-000080")


def test_a_dark_phone_unlocks_and_compares_base_with_trained(visit, expect):
    page = visit(settings(key="", compare=True), viewport=PHONE, color_scheme="dark")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That key was not accepted.")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Compare with base")).to_be_checked()
    say(page, "Hello" * 12)
    expect(page.locator("article.done header")).to_have_text(["Base", "Trained"])

    expect(page.get_by_label("Theme")).to_be_hidden()
    page.get_by_label("Fleet and settings").click()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 24, 28)")
    page.get_by_label("Theme").select_option("light")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")


# How far from the left each of these words stands.
LEFTS = """(element, words) => words.map((word) => {
  const [range, text] = [new Range(), element.firstChild];
  range.setStart(text, text.data.indexOf(word));
  range.setEnd(text, text.data.indexOf(word) + word.length);
  return range.getBoundingClientRect().left;
})"""


def test_the_report_reads_right_to_left_and_on_a_phone(browser):
    words = ["أطلقت", "Apple", "جهازا", "!"]
    text = "A line in English.\n" + " ".join(words)
    metrics = {name: [0.2, 0.9] for name in ("الدقة", "rouge1", "rouge2", "a_long_name_" * 4)}
    table = [["Metric", "Mean", "95% interval", "Rows"]]
    table += [[name, "0.550", "0.200 to 0.900", "2"] for name in metrics]
    rows = [{"idx": i, "generated": text, "reference": text, "document": text} for i in (0, 1)]
    with browser.new_page(viewport=PHONE) as page:
        page.set_content(write_report("run", {"Data": "a_long_path/" * 9}, table, metrics, rows))
        page.locator("summary").first.click()
        quoted = page.get_by_text("Apple").filter(visible=True).all()
        assert len(quoted) == 5
        for element in quoted:
            lefts = element.evaluate(LEFTS, words)
            assert lefts == sorted(lefts, reverse=True)

        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.locator("figcaption").all_inner_texts() == list(metrics)
        for image in page.locator("img").all():
            svg = base64.b64decode(image.get_attribute("src").partition(",")[2]).decode()
            width_pt = float(re.search(r'width="([\d.]+)pt"', svg)[1])
            label_pt = 100 * min(map(float, re.findall(r"scale\((0\.\d+) -", svg)))
            assert label_pt * image.bounding_box()["width"] / width_pt >= 11
