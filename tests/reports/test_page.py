"""The report's page, in headless Chromium."""

import base64
import json
import re
from xml.etree import ElementTree

import pytest
from support import browser
from support.report_lab import HOSTILE, HOUR, SUBMITTED
from support.user import eventually, skip_outside_ci

in_browser = pytest.mark.browser


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if not browser.is_installed():
        skip_outside_ci("needs chromium and chromedriver: .ci/install-browser")
    downloads = tmp_path_factory.mktemp("downloads")
    with browser.start(downloads) as driver:
        driver.downloads = downloads
        yield driver


@pytest.fixture
def pages(lab):
    for day, name in enumerate(HOSTILE):
        lab.job(name, day=day, project=name)
    lab("report", 1, "--html=one.html")
    lab("report", "--by=name", "--html=many.html")
    return {name: lab.root / f"{name}.html" for name in ("one", "many")}


def charts(path):
    found = json.loads(re.search(r'id="charts">(.*?)</script>', path.read_text())[1])
    return {chart["kind"]: chart for chart in found}


def texts(driver, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
    return driver.execute_script(script, selector)


def test_the_charts_hold_the_worked_figures(pages):
    def at(hours):
        return (SUBMITTED + hours * HOUR) * 1000

    one, many = charts(pages["one"]), charts(pages["many"])
    assert one["grid"]["run"]["pieces"] == [[[at(3), 100], [at(4), 200], [at(5), 200]]]
    assert one["grid"]["atOnce"]["pieces"] == [[[at(0), 500], [at(1), 400], [at(2), 400]]]
    assert one["power"]["rows"][0] == [at(3), 1125, 300, 75]
    assert one["power"]["rows"][-1] == [at(5), 3375, 900, 225]
    assert [row["actual"] for row in one["against"]["rows"]] == pytest.approx([111.11, 120, 105])
    assert (many["cumulative"]["unit"], many["cumulative"]["points"][-1][1]) == ("kg CO2", 10.15)
    assert many["diagonal"]["points"][0][:2] == [1, 1.05]
    assert many["timeline"]["lanes"][-1]["ran"] == [[at(6 * 24 + 3), at(6 * 24 + 5)]]


@in_browser
@pytest.mark.parametrize(("name", "count"), [("one", 4), ("many", 6)])
@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (360, "dark")])
def test_it_draws_fits_and_loads_nothing(chromium, pages, name, count, width, scheme):
    chromium.get_log("performance")
    browser.show(chromium, pages[name], width, scheme)
    drawn = texts(chromium, ".screen svg")
    assert len(drawn) == count
    assert all(drawn)
    assert not any("NaN" in text or "undefined" in text for text in drawn)
    assert chromium.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in chromium.get_log("performance")]
    asked = [e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")]
    assert [url for url in asked if not url.startswith("data:")] == [pages[name].as_uri()]
    assert chromium.execute_script("return document.documentElement.scrollWidth") <= width
    red = chromium.execute_script("return getComputedStyle(document.body).backgroundColor")[4:7]
    assert (int(red.strip(",")) < 60) == (scheme == "dark")


@in_browser
def test_names_stay_text(chromium, pages):
    browser.show(chromium, pages["one"])
    assert texts(chromium, "h1") == [HOSTILE[0]]
    assert texts(chromium, ".headlines .value") == ["1.05 kg", "6.00 kWh", "2 h", "1.45 kg"]
    browser.show(chromium, pages["many"])
    assert HOSTILE[5] in texts(chromium, "#jobs td")
    assert (len(texts(chromium, "script")), texts(chromium, "img:not(.paper)")) == (3, [])
    hover = """
        const screen = document.querySelector("#trend .screen");
        const chart = echarts.getInstanceByDom(screen);
        const dataIndex = chart.getOption().xAxis[0].data.findIndex((x) => x.startsWith("<script"));
        chart.dispatchAction({ type: "showTip", seriesIndex: 0, dataIndex });
    """
    chromium.execute_script(hover)
    eventually(
        lambda: any("Emitted: 1.05" in tip for tip in texts(chromium, "#trend .screen div")), 10
    )
    assert texts(chromium, "#trend script") == []


@in_browser
def test_each_chart_saves_as_a_light_svg_and_prints(chromium, pages):
    browser.show(chromium, pages["many"], scheme="dark")
    for number, button in enumerate(chromium.find_elements("tag name", "button"), 1):
        button.click()
        eventually(lambda n=number: len(list(chromium.downloads.glob("*.svg"))) == n, 20)
    saved = {path.stem: ElementTree.parse(path).getroot() for path in chromium.downloads.iterdir()}
    assert len(saved) == 6
    assert all(svg[0].get("fill") == "#ffffff" for svg in saved.values())
    assert "6 </script><img" in "".join(saved["the-queue-over-the-grid-s-intensity"].itertext())
    browser.show(chromium, pages["one"], scheme="dark", media="print")
    shown = "return [...document.querySelectorAll(arguments[0])].map((x) => x.offsetHeight > 50)"
    assert chromium.execute_script(shown, ".paper") == [True] * 4
    assert chromium.execute_script(shown, ".screen") == [False] * 4
    assert (
        chromium.execute_script("return getComputedStyle(document.body).color") == "rgb(27, 36, 32)"
    )
    assert base64.b64decode(chromium.print_page()).startswith(b"%PDF")
