"""The chat page, in Chromium."""

import json
import shutil

import pytest

from tests.support import ROOT, needs, needs_program
from tests.support.serving import reciting, serving

pytestmark = [needs("playwright"), needs_program("chromium")]

ANSWER = (
    "# Plan\n\n**Bold** 語🙂 and `code`\n\n1. one\n2. two\n\n```py\nprint('<b>')\n```\n\n"
    "|a|b|\n|-|-|\n|1|2|\n\n<img src=x onerror=alert(1)>\n\n"
    "[bad](javascript:alert(1)) ![far](http://localhost:1/x.png)"
)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(reciting(ANSWER, tmp_path_factory.mktemp("reciter")), "torch,torch") as client:
        yield client


@pytest.fixture
def client(shared):
    yield shared
    shared.pause_s = 0


@pytest.fixture
def visit(browser):
    """Opens a server's page. It must raise nothing, run no dialog and call nobody else."""
    troubles, contexts = [], []

    def visit(client, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: troubles.append(error.message))
        page.on("request", lambda r: r.url.startswith(client.url) or troubles.append(r.url))
        page.on("dialog", lambda d: d.accept() if d.type == "confirm" else troubles.append(d))
        page.goto(client.url)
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


def say(page, text):
    """The request that this makes."""
    with page.expect_request("**/chat") as request:
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
    return request.value.post_data_json


def test_a_reply_is_markdown_and_never_html(visit, client, expect):
    page = visit(client)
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


def test_stop_frees_the_slot_and_retry_asks_again_with_the_settings(visit, client, expect):
    page, client.pause_s = visit(client), 0.1
    say(page, "Hi")
    expect(page.locator("article h2")).to_have_text("Plan")
    page.keyboard.press("Escape")
    expect(page.locator("article footer")).to_have_text("Stopped")
    client.wait_until_idle()

    client.pause_s = 0
    for label, value in {"Temperature": "0", "Top k": "5", "Max tokens": "3"}.items():
        page.get_by_label(label).fill(value)
    with page.expect_request("**/chat") as request:
        page.get_by_label("Retry").click()
    body = request.value.post_data_json
    assert (body["temperature"], body["top_k"], len(body["messages"])) == (0, 5, 1)
    expect(page.locator("article")).to_have_count(1)
    expect(page.locator("article footer")).to_contain_text("cut off")

    say(page, "x" * 600)
    expect(page.get_by_role("alert")).to_contain_text("The context holds 512 tokens")
    sent = [message["content"] for message in say(page, "Go on")["messages"]]
    assert sent == ["Hi", "# P", "Go on"]


def test_conversations_are_kept(visit, client, expect):
    stored = json.loads((ROOT / "tests/fixtures/chat-1/local_storage.json").read_text("utf-8"))
    items = [{"name": name, "value": json.dumps(value)} for name, value in stored.items()]
    items.append({"name": "mlxcluster.chat.torn", "value": "{"})
    page = visit(client, storage_state={"origins": [{"origin": client.url, "localStorage": items}]})
    page.get_by_role("link", name="An old question").click()
    assert [message["content"] for message in say(page, "More")["messages"]] == [
        "Be brief.",
        "An old question",
        "An old answer",
        "More",
    ]
    expect(page.locator("article footer").last).to_contain_text("cut off")
    page.keyboard.press("Control+Shift+O")
    expect(page.locator("article")).to_have_count(0)
    say(page, "A new one")
    expect(page.locator("article footer")).to_contain_text("cut off")
    page.reload()
    expect(page.locator("article h2")).to_have_text("Plan")
    expect(page.locator("nav a")).to_have_text(["A new one", "An old question"])
    page.get_by_label("Delete").first.click()
    page.reload()
    expect(page.locator("nav a")).to_have_text(["An old question"])


def test_a_dark_phone_unlocks_and_compares_base_with_trained(visit, expect, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures/format-1")
    with serving("lora/step-000001", api_key=("sesame",), max_tokens=6) as client:
        page = visit(client, viewport={"width": 360, "height": 700}, color_scheme="dark")
        for key in ("wrong", "sesame"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_label("Compare with base")).to_be_checked()
        models = []
        page.on("request", lambda r: r.post_data and models.append(r.post_data_json["model"]))
        say(page, "Hello" * 12)
        expect(page.locator("article.done header")).to_have_text(["Base", "Trained"])
        assert sorted(models) == ["base", "trained"]

        expect(page.get_by_label("Theme")).to_be_hidden()
        page.get_by_label("Fleet and settings").click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(23, 24, 28)")
        page.get_by_label("Theme").select_option("light")
        expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")
