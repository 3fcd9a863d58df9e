"""Headless Chromium for files and loopback, with all that it would fetch by itself turned off."""

import json
import os
import shutil

from selenium import webdriver

FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars
"""
# No name resolves, but for one that plays a stranger's name that has been pointed at loopback.
FOREIGN_NAME = "rebound.test"
_NAMES = f"MAP {FOREIGN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start(downloads=None):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    for flag in [*FLAGS.split(), f"--host-resolver-rules={_NAMES}", *as_root]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    if downloads:
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def show(driver, page, width=1100, scheme="light", media="", height=900):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media, "features": features})
    driver.get(page if isinstance(page, str) else page.resolve().as_uri())


def texts(driver, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
    return driver.execute_script(script, selector)


def requested(driver):
    """Since the last call."""
    events = [json.loads(entry["message"])["message"] for entry in driver.get_log("performance")]
    asked = [e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")]
    return [url for url in asked if not url.startswith("data:")]
