"""The page, in Chromium, against the real server."""

import json
import os
import re
import subprocess
import sys

import pytest
import tokenizers
from playwright.sync_api import expect

from dllm_backend.settings import BUNDLED_MODEL
from load.browser import chromium
from load.checkpoints import write_adapter
from support import pictures
from support.server import Server, eventually, run_cli
from training.tasks import number_words

KEY = "the-pages-key"
WORDS = "one hundred twenty three thousand four hundred fifty six"
HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script>é😀'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    adapter = write_adapter(BUNDLED_MODEL, folder / "adapter", 4, 0)
    for flags in (
        [
            "--plugins=load.faulty_plugin,support.scripted",
            "--lora-modules",
            f"{HTML[:5]}>={adapter}",
        ],
        ["--name=seeing", "--model", pictures.gemma(folder / "gemma").folder],
    ):
        assert run_cli("export", folder / "models", *flags).returncode == 0
    with Server("--model-repository", folder / "models", openai=True) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Fails if a page throws, breaks its content policy, or calls another server."""
    faults, contexts = [], []

    def visit(server, **options):
        contexts.append(browser.new_context(**options))
        page, url = contexts[-1].new_page(), server.openai.removesuffix("v1")
        page.on("pageerror", faults.append)
        page.on("console", lambda own: "Policy" in own.text and faults.append(own.text))
        page.on("request", lambda own: own.url.startswith((url, "data:")) or faults.append(own.url))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(visit, server):
    return visit(server, reduced_motion="reduce")


def choose(page, side=0, **values):
    panel = page.locator(".side").nth(side)
    if panel.get_attribute("open") is None:
        panel.locator("summary").click()
    for name, value in values.items():
        control = panel.locator(f"[name={name}]")
        is_list = control.evaluate("own => own.tagName") == "SELECT"
        (control.select_option if is_list else control.fill)(str(value))


def send(page, text):
    count = page.locator(".question").count()
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")
    expect(page.locator(".question")).to_have_count(count + 1)
    return page.locator(".answer").last


def ask(page, text):
    answer = send(page, text)
    expect(page.locator("#send")).to_be_visible()
    return answer


def figures(answer):
    parts = answer.locator(".figures > span:has(b)").all_text_contents()
    return {part.partition(" ")[2]: float(part.split()[0].replace(",", "")) for part in parts}


def test_a_block_settles_before_your_eyes_and_can_be_replayed(visit, server):
    page = visit(server)
    choose(page, threshold=1)
    answer = send(page, "spell 123456")
    expect(answer.locator(".canvas:has(.blank):has(.settled)")).to_be_visible()
    expect(page.locator("#send")).to_be_visible()
    expect(answer.locator(".tokens")).to_have_text(WORDS)
    shown = figures(answer)
    assert shown["tokens"] == 10 and 0.5 < shown["tokens per pass"] <= 1
    assert shown["tokens/s"] > 0 and shown["ms to the first token"] > 0

    slider, settled = answer.locator("input"), []
    slider.press("Home")
    for _ in range(5):
        settled.append(answer.locator(".settled, .token").count())
        slider.press("ArrowRight")
    assert settled == [0, 1, 2, 3, 4]
    slider.press("End")
    expect(answer.locator(".tokens")).to_have_text(WORDS)

    def colours(mode):
        page.select_option("#colour", mode)
        script = "all => all.map(own => getComputedStyle(own).backgroundColor)"
        return answer.locator(".token").evaluate_all(script)

    assert len(set(colours("step"))) > 3 and len(set(colours("none"))) == 1
    assert colours("step") != colours("confidence") != colours("none")


def test_every_example_gets_its_right_answer(page):
    answers = [
        " ".join(number_words(987654321)),
        "a b c f k m q t x z",
        "even odd even",
        "four thousand twenty one",
    ]
    expect(page.locator("#examples button")).to_have_count(len(answers))
    for index, text in enumerate(answers):
        page.locator("#examples button").nth(index).click()
        expect(page.locator(".answer[aria-busy=false] .tokens")).to_have_text(text)
        assert page.locator(".given").count() == 2 * (index == 3)
        page.click("#clear")


def test_two_settings_and_an_adapter_side_by_side(page):
    page.check("#compare")
    choose(page, 1, algorithm="fixed_steps", steps=8, ranking="leftmost")
    assert page.locator(".side").nth(1).locator("[name=threshold]").count() == 0
    ask(page, "spell 123456")
    left, right = page.locator(".answer").all()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert figures(left)["tokens per pass"] > 2 * figures(right)["tokens per pass"]
    expect(right.locator("h3")).to_have_text("dllm · fixed_steps · steps 8 · ranking leftmost")
    choose(page, 1, model=f"{HTML[:5]}>")
    expect(page.locator(".side").nth(1).locator("[name=threshold]")).to_be_visible()
    adapted = ask(page, "spell 77")
    assert adapted.locator(".error").is_hidden() and HTML[:5] in adapted.locator("h3").inner_text()
    assert adapted.locator(".curl").text_content().count('"role"') == 3  # it has its history


def test_the_code_makes_the_same_call(page):
    choose(page, threshold=0.5, max_tokens=3)
    answer = ask(page, 'it\'s \\ "$HOME" spell 123456')
    text = answer.locator(".tokens").text_content()
    curl, python = (answer.locator(own).text_content() for own in (".curl", ".python"))
    reply = json.loads(subprocess.check_output(curl, shell=True))
    assert reply["choices"][0]["message"]["content"] == text and "threshold" in curl
    assert subprocess.check_output([sys.executable, "-c", python], text=True) == text + "\n"


def test_an_image_where_the_model_takes_one(page):
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#attach")).to_be_hidden()
    choose(page, model="seeing")
    expect(page.locator("#attach")).to_be_visible()
    choose(page, max_tokens=6, steps=2, seed=0)
    without = ask(page, "what").locator(".tokens").text_content()
    page.click("#clear")
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    picture = pictures.saved(pictures.noise(64, 48), "PNG")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": picture})
    expect(page.locator("#pictures img")).to_be_visible()
    answer = ask(page, "what")
    assert answer.locator(".error").is_hidden() and page.locator(".question img").is_visible()
    assert answer.locator(".tokens").text_content() != without


def write_with_a_script(page, tokens):
    """The prompt "a" has three tokens."""
    script = json.dumps(tokens)
    choose(page, algorithm="scripted", script=script, prompt_length=3, max_tokens=len(tokens))
    return ask(page, "a")


def test_html_from_a_model_or_a_user_stays_text(page):
    tokenizer = tokenizers.Tokenizer.from_file(str(BUNDLED_MODEL / "tokenizer.json"))
    answer = write_with_a_script(page, tokenizer.encode(HTML).ids)
    assert answer.locator(".tokens").text_content() == HTML
    ask(page, HTML)
    assert page.locator(".question").last.text_content() == HTML
    assert page.locator("#turns :is(img, script)").count() == 0 and page.title() == "dllm-triton"


def test_an_answer_of_2000_tokens(visit, server):
    page = visit(server)
    answer = write_with_a_script(page, [300 + i % 50 for i in range(2000)])
    expect(answer.locator(".token")).to_have_count(2000)
    expect(answer.locator(".figures")).to_be_in_viewport()
    answer.locator("input").fill("100")
    expect(answer.locator(".token")).to_have_count(797)


def test_stop_and_errors(page, server):
    choose(page, algorithm="faulty", delay=0.5, threshold=1)
    answer = send(page, "spell 987654321")
    expect(answer.locator(".token").first).to_be_visible()
    page.click("#stop")
    expect(answer.locator(".figures")).to_contain_text("Stopped")
    eventually(lambda: re.search(r'outcome="cancelled".* 1\n', server.metrics()))
    choose(page, delay=0, fault="exception")
    expect(ask(page, "spell 1").locator(".error")).to_contain_text("internal error")
    expect(page.locator("#prompt")).to_have_value("spell 1")
    choose(page, fault="none", max_tokens=99999)
    expect(ask(page, "spell 1").locator(".error")).to_contain_text("max_tokens is 99999")
    choose(page, threshold=7)
    page.press("#prompt", "Enter")
    expect(page.locator("[name=threshold]")).to_be_focused()


def test_by_keyboard_with_a_key_until_the_server_is_lost(visit):
    with Server("--plugins=load.faulty_plugin", "--api-key", KEY, openai=True) as server:
        assert eventually(lambda: f"Watch it write at {server.openai[:-2]}" in server.log)
        page = visit(server)
        for key, notice in (("wrong", "asks for a key"), (KEY, "refused that key")):
            expect(page.locator("#notice")).to_contain_text(notice)
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.locator("#prompt")).to_be_focused()
        page.keyboard.type("spell 12\n")
        expect(page.locator(".answer[aria-busy=false] .tokens")).to_have_text("twelve")
        for _ in range(2):
            page.keyboard.press("Shift+Tab")
        expect(page.locator(".replay input")).to_be_focused()
        curl = page.locator(".curl").text_content()
        reply = subprocess.check_output(curl, shell=True, env=os.environ | {"DLLM_API_KEY": KEY})
        assert b"twelve" in reply and KEY not in page.content()

        choose(page, algorithm="faulty", delay=1, threshold=1)
        answer = send(page, "spell 987654321")
        expect(answer.locator(".settled").first).to_be_visible()
        server.process.kill()
        expect(answer.locator(".error")).to_have_text("The connection to the server was lost.")
        expect(page.locator("#send")).to_be_visible()
        expect(ask(page, "spell 1").locator(".error")).to_contain_text("can't be reached")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone(visit, server, scheme):
    page = visit(server, viewport={"width": 360, "height": 700}, color_scheme=scheme)
    page.check("#compare")
    answer = ask(page, "spell 987654321 " + "x" * 80)
    answer.locator("summary").click()
    script = "all => all.every(own => own.scrollWidth <= own.clientWidth)"
    assert page.locator("html, main, #sides").evaluate_all(script)
    expect(page.locator("#send")).to_be_in_viewport()
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.search(r"\d+", colour)[0]) < 128) == (scheme == "dark")
