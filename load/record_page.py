"""Records the README's animation: the page compares two thresholds on the bundled model."""

import argparse
import io
from pathlib import Path

from PIL import Image

from load.browser import chromium
from load.server import free_ports, serve

PASS_MS, HOLD_MS = 330, 2600


def record(file: Path) -> None:
    (port,) = free_ports(1)
    with serve("--openai-port", port, "--served-model-name", "toy"), chromium() as browser:
        page = browser.new_page(viewport={"width": 880, "height": 520})
        page.goto(f"http://127.0.0.1:{port}/")
        page.wait_for_selector("#examples button")
        page.check("#compare")
        page.locator("[name=threshold]").first.fill("1")
        for summary in page.locator(".side summary").all():
            summary.click()
        for _ in range(2):  # the first call warms the connection up
            page.click("#clear")
            page.click("text=spell 987654321")
            page.wait_for_selector("#send")
        # The sliders give every pass exactly once, however slow a screenshot is.
        sliders, frames = page.locator(".replay input").all(), []
        lasts = [int(own.get_attribute("max") or 0) for own in sliders]
        for number in range(max(lasts) + 1):
            for slider, last in zip(sliders, lasts, strict=True):
                slider.fill(str(min(number, last)))
            page.focus("#prompt")
            frames.append(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
    durations = [*[PASS_MS] * (len(frames) - 1), HOLD_MS]
    frames[0].save(file, save_all=True, append_images=frames[1:], duration=durations, loop=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="A .gif to write.")
    record(parser.parse_args().file)
