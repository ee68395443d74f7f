import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import paddle
import pytest

import astjit


class Ranker(paddle.nn.Layer):
    def forward(self, x):
        hidden = paddle.tanh(x * 2 + 1) * x
        cut = np.percentile(x.numpy(), 50)  # </span><img src=x id=injected> & 步
        inverse = paddle.linalg.inv(hidden + 9 * paddle.eye(64))
        return paddle.exp(inverse - cut) + hidden


@pytest.fixture(scope="module")
def explanation():
    paddle.seed(0)
    return astjit.explain(Ranker(), paddle.rand([64, 64]))


def test_regions_statements_and_shares(explanation):
    first = Ranker.forward.__code__.co_firstlineno
    assert [region.lines for region in explanation.regions] == [
        range(first + 1, first + 2),
        range(first + 3, first + 5),
    ]
    assert [(one.code, one.location.line) for one in explanation.eager_statements] == [("AJ201", first + 2)]
    assert [fate.name for fate in explanation.listings[0].fates.values()] == ["NATIVE", "EAGER", "PADDLE", "NATIVE"]
    assert "x" in explanation.regions[0].variants[0].guards
    assert explanation.is_warm and explanation.kernels >= 2
    assert 0 < explanation.native_operation_share < 1 and 0 < explanation.native_time_share < 1
    assert "2 regions, 1 eager statement" in str(explanation) and "np.percentile" in str(explanation)


def test_a_plain_layer_is_left_as_it_was():
    layer, x = paddle.nn.Linear(3, 3), paddle.rand([2, 3])
    np.testing.assert_allclose(astjit.explain(layer, input=x).result, layer(x), rtol=1e-6)
    assert "forward" not in vars(layer)
    with pytest.raises(TypeError):
        astjit.explain(3)


def test_a_warm_target_runs_once_and_keeps_its_history():
    @astjit.compile
    def halve(x, mode):
        while x.sum() > 1:
            x = x / 2
        return x + 1 if mode == "up" else x - 1

    for mode in ("up", "down") * 3:
        halve(paddle.ones([8]), mode)
    explained = astjit.explain(halve, paddle.ones([8]), "up")
    assert explained.calls == 1 and len(explained.regions[0].variants) == 2
    assert "`mode`" in explained.recompilations[0].reason and "<svg" in explained._repr_html_()
    np.testing.assert_array_equal(halve(paddle.ones([8]), "up"), explained.result)


MEASURE = """<script>
const all = query => [...document.querySelectorAll(query)];
const boxes = all("svg rect").map(box => box.getBoundingClientRect());
const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
document.title = JSON.stringify({
  colours: all(".listing div").map(line => getComputedStyle(line).backgroundColor),
  source: document.querySelector(".listing").textContent,
  boxes: boxes.filter(box => box.width > 0).length,
  overlaps: boxes.filter(a => boxes.some(b => a !== b && overlap(a, b))).length,
  spilled: all("svg text").filter(text => text.getBBox().width > boxes[0].width).length,
  foreign: all("img, link, [src], [href]").length + performance.getEntriesByType("resource").length,
  scrolls: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


def test_the_page_in_a_browser(explanation, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium on PATH")
    page = tmp_path / "page.html"
    explanation.save(page)
    page.write_text(page.read_text("utf-8").replace("</body>", MEASURE + "</body>"), "utf-8")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}/profile", "--window-size=600,900"]
    flags += [f"--disable-{feature}" for feature in quiet] + ["--no-sandbox"] * (
        hasattr(os, "geteuid") and not os.geteuid()
    )
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, timeout=120
    ).stdout.decode()
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom, re.DOTALL)[1]))
    assert len(set(seen["colours"])) == 4 and "</span><img src=x id=injected> & 步" in seen["source"]
    assert seen["boxes"] == sum(len(region.variants[0].steps) for region in explanation.regions)
    assert (seen["overlaps"], seen["spilled"], seen["foreign"], seen["scrolls"]) == (0, 0, 0, False)
