"""The page of `serve`, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from localspec.server.service import Service
from localspec.server.transport.access import Access
from testkit.clients.in_process import InProcess
from testkit.models.tiny import write_tiny_model
from testkit.models.vision import picture, write_projector

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; **b**'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """It takes the name box.test for loopback, and knows no other name."""
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    rules = "--host-resolver-rules=MAP box.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        place = {"executable_path": program} if program else {"channel": "chrome"}
        yield playwright.chromium.launch(args=[rules, "--no-proxy-server"], **place)


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.asked, page.faults = [], []
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("pageerror", lambda error: page.faults.append(error))
    yield page
    page.close()
    assert not page.faults


def send(page, text):
    expect(page.locator("#model option")).not_to_have_count(0)
    page.fill("#question", text)
    page.press("#question", "Enter")


def wait_for_replies(page, count):
    expect(page.locator(".turn")).to_have_count(count)
    expect(page.locator("#send")).to_have_text("Send")


def test_a_chat_shows_tints_and_figures_and_text_stays_text(page, tiny):
    with InProcess(tiny) as server:
        assert len((response := page.goto(server.url)).body()) < 18_000
        server.reply = HOSTILE
        send(page, f"Say {HOSTILE}")
        wait_for_replies(page, 1)
        assert page.inner_text(".answer") == HOSTILE
        assert page.inner_text(".user") == f"Say {HOSTILE}"
        assert page.title() == "localspec" and not page.locator("#turns :not(div, span)").count()
        assert re.search(r"\d+ tokens · [\d.]+ tok/s · \d+% accepted", page.inner_text(".figures"))
        drafted = page.locator(".answer span")
        assert 0 < drafted.count() <= server.metric("accepted_tokens_total")
        expect(drafted.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
        page.uncheck("#tint")
        expect(drafted.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")

        page.reload()
        server.reply = "Gladly."
        send(page, "Again")
        wait_for_replies(page, 2)
        assert f"assistant\n{HOSTILE}<|im_end|>" in server.prompt()
        send(page, "long " * 300)
        expect(page.locator("#problem")).to_contain_text("maximum context length")
        assert page.input_value("#question") == "long " * 300
        page.click("#clear")
        expect(page.locator(".turn")).to_have_count(0)
    assert all(url.startswith(server.url) for url in page.asked)
    assert "default-src 'none'" in response.headers["content-security-policy"]


def test_every_clients_request_is_shown_as_it_runs_without_its_text(page, tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf", metadata={"context_length": 10**6})
    with InProcess(model, ctx=200_000) as server:
        page.goto(server.url)
        row = page.locator("#requests tr").first
        with server.chat("A secret", max_tokens=None, stream=True):
            expect(row).to_contain_text(re.compile(r"writing\s+/v1/chat/completions · m"))
            tokens, speed, accepted = (row.locator("td").nth(column) for column in (1, 2, 3))
            expect(speed).to_have_text(re.compile(r"^\d+\.\d$"))
            expect(accepted).to_have_text(re.compile(r"^\d+%$"))
            expect(tokens).not_to_have_text(tokens.inner_text())
        expect(row).to_contain_text("· 499")
        assert "secret" not in server.http.get("/page/requests").text

        send(page, "Go on")
        expect(page.locator(".figures")).to_contain_text("tok/s")
        page.click("#send")
        expect(page.locator(".figures")).to_contain_text("stopped")
        server.wait_for_load(busy=0)


def test_it_asks_for_the_key_and_obeys_the_rules_on_hosts_and_origins(page, tiny):
    with InProcess(tiny) as server:
        assert page.goto(server.url.replace("127.0.0.1", "box.test")).status == 403
    service = Service(access=Access(api_key="sesame", hosts=["box.test"]))
    with InProcess(tiny, service=service) as server:
        server.reply, url = "Welcome.", server.url.replace("127.0.0.1", "box.test")
        assert page.goto(url).status == 401
        for key, problem in (("wrong", re.compile("not this")), ("sesame", "")):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#problem")).to_have_text(problem)
        send(page, "Hello")
        expect(page.locator(".answer")).to_have_text("Welcome.")
        expect(page.locator("#requests")).to_contain_text("/page/chat")
        assert not any("sesame" in each for each in page.asked)
        assert server.http.get("/page/requests").status_code == 401
        assert server.http.post("/page/chat", json={}).status_code == 401
        other_port = {"host": url[7:], "origin": "http://box.test:1", "x-api-key": "sesame"}
        assert server.http.post("/page/chat", json={}, headers=other_port).status_code == 403


def test_an_image_can_be_sent_to_a_model_with_vision(page, tiny, tmp_path):
    (image := tmp_path / "a.png").write_bytes(picture())
    with InProcess(tiny, mmproj=str(write_projector(tmp_path / "p.gguf"))) as server:
        server.reply = "A boat."
        page.goto(server.url)
        expect(page.locator("#images")).to_be_visible()
        page.set_input_files("#images", image)
        send(page, "What is it?")
        expect(page.locator(".answer")).to_have_text("A boat.")
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 96)
        assert server.prepared.request.images


def test_neither_stopping_nor_a_reload_loses_a_word(page, tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf", metadata={"context_length": 10**6})
    with InProcess(model, ctx=200_000) as server:
        page.goto(server.url)
        with server.paused():
            for end in (lambda: page.click("#send"), page.reload):
                send(page, "Asked")
                expect(page.locator("#send")).to_have_text("Stop")
                page.fill("#question", "Typed meanwhile")
                end()
                expect(page.locator("#question")).to_have_value("Asked\n\nTyped meanwhile")
                expect(page.locator(".turn")).to_have_count(0)
        send(page, "Go on")
        expect(page.locator(".answer")).not_to_be_empty()
        page.fill("#question", "Not yet sent")
        written = page.inner_text(".answer")
        page.reload()
        expect(page.locator(".figures")).to_contain_text("stopped")
        assert page.inner_text(".answer").startswith(written)
        assert page.input_value("#question") == "Not yet sent"
