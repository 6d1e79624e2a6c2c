"""The page at /, in Firefox."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait
from serving import PATIENCE, Server, serving

MARKUP = '<img src="data:," onerror="document.title = 1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser() -> Iterator[webdriver.Firefox]:
    options = webdriver.FirefoxOptions()
    options.binary_location = f"{sys.prefix}/bin/FirefoxApp/firefox"
    options.add_argument("-headless")
    # It needs nothing but the server's address.
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.dns.disabled", True)
    service = webdriver.FirefoxService(
        f"{sys.prefix}/bin/geckodriver", env=os.environ | {"LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    )
    with webdriver.Firefox(options, service) as firefox:
        firefox.set_window_size(1200, 800)
        yield firefox


def texts(browser: webdriver.Firefox, selector: str) -> list[str]:
    """In one call, since the page replaces its figures every second."""
    return browser.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)


def until(browser: webdriver.Firefox, holds: Callable[[], Any]) -> None:
    WebDriverWait(browser, PATIENCE / 5, 0.05).until(lambda _: holds())


def ask(browser: webdriver.Firefox, question: str) -> None:
    answers = len(texts(browser, ".usage"))
    browser.find_element(By.ID, "question").send_keys(question, Keys.ENTER)
    until(
        browser, lambda: len(texts(browser, ".usage")) > answers and browser.find_element(By.ID, "send").is_displayed()
    )


def test_a_chat_beside_the_live_stages(browser: webdriver.Firefox, server: Server) -> None:
    browser.get(server.url)
    until(browser, lambda: texts(browser, "#state") == ["ready"])
    ranks = server.status()["ranks"]
    assert texts(browser, ".stage h2") == [
        f"Stage {r['stage']}: layers {r['first_layer']} to {r['last_layer']}" for r in ranks
    ]
    assert f"{ranks[1]['allocated_bytes'] / 2**20:.1f} MiB," in texts(browser, ".rank")[1]
    assert "100%" not in texts(browser, ".rank")[1]

    ask(browser, "What is 3 plus 4?")
    assert [text.strip() for text in texts(browser, ".reasoning, .assistant .text")] == [
        "3 + 4 = 7",
        "The answer is 7.",
    ]
    until(browser, lambda: "100%" in texts(browser, ".rank")[1])

    browser.find_element(By.ID, "clear").click()
    browser.find_element(By.ID, "think").click()
    ask(browser, "Say hello in Japanese.")
    assert texts(browser, ".assistant .text") == ["こんにちは、世界！🌸"]


def test_markup_stays_text_behind_a_key(browser: webdriver.Firefox, flags: list[str]) -> None:
    with serving(*flags, "--name", MARKUP, "--api-key", "sesame") as server:
        browser.get(server.url)
        until(browser, lambda: texts(browser, "#state") == ["needs the API key"])
        browser.find_element(By.ID, "key").send_keys("sesame")
        until(browser, lambda: texts(browser, "#model") == [MARKUP])

        # nano does not write markup, so its answer is supplied.
        browser.execute_script(
            """const [markup] = arguments, real = window.fetch;
            const delta = {reasoning_content: markup, content: markup};
            const chunks = [{choices: [{delta}]}, {error: {message: markup}}];
            const events = chunks.map((chunk) => `data: ${JSON.stringify(chunk)}\\n\\n`).join("");
            window.fetch = async (path, options) => (options.body ? new Response(events) : real(path, options));""",
            MARKUP,
        )
        browser.find_element(By.ID, "question").send_keys(MARKUP, Keys.ENTER)
        until(browser, lambda: texts(browser, ".user, .reasoning, .assistant .text, .error") == [MARKUP] * 4)
        assert browser.find_elements(By.CSS_SELECTOR, "img, b") == []
        assert browser.title == "Volley"
    until(browser, lambda: texts(browser, "#state") == ["unreachable"])
