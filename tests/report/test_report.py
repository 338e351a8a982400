import re
from html.parser import HTMLParser

import numpy as np
import pytest
from toys import labels_of, mlp, uniform

import jaxrobust as jrb
from jaxrobust.report import evidence

pytestmark = pytest.mark.usefixtures("compile_quickly")

MODEL, X, THREAT = mlp([36, 8, 3], seed=1), uniform(24, 6, 6, 1), jrb.Linf(0.03)
Y = labels_of(MODEL, X)
NAMES = ["<script>alert(1)</script>", '"><img src=//x>', "{{ 7 * 7 }}\x1b[2J"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def audit():
    return jrb.audit(MODEL, X, Y, THREAT)


def test_the_page_is_self_contained_and_names_stay_text(audit):
    files = [f"<b>{row}.png" for row in range(24)]
    report = jrb.report.audit_report(MODEL, X, audit, class_names=NAMES, file_names=files)
    page = Page(report.html)
    assert audit.headline() in page.text
    assert all(NAMES[label] in page.text for label in set(Y))
    assert files[audit.broken.argmax()] in page.text
    assert "rotation in degrees" in page.text
    assert "script" not in {tag for tag, _ in page.tags}
    links = [
        value for _, found in page.tags for name, value in found.items() if name in ("src", "href")
    ]
    assert len(links) == 2 + 3 * min(audit.broken.sum(), 12)
    assert all(link.startswith("data:") for link in links)
    ((_, frame),) = Page(report._repr_html_()).tags
    assert frame["srcdoc"] == report.html
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", str(report))
    with pytest.raises(jrb.InputError, match="not the data that was audited"):
        jrb.report.audit_report(MODEL, X[::-1], audit)


def test_the_curve_passes_through_the_bracket(audit):
    curve = evidence.accuracy_against_eps(MODEL, X, audit)
    assert curve.unbroken[0] == 1
    assert curve.eps[100] == THREAT.eps
    assert audit.bracket[0] == curve.certified <= curve.unbroken[100] + 1e-9
    assert curve.unbroken[100] <= audit.bracket[1] + 1e-9
    assert (np.diff(curve.unbroken) <= 0).all()
