import re
from datetime import date
from html.parser import HTMLParser

import numpy as np
import pytest
from toys import labels_of, mlp, uniform

import jaxrobust as jrb
from jaxrobust.report import brackets, features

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


def test_the_curve_is_of_real_audits_and_passes_through_the_bracket():
    weights, x = np.float32([[1, -1], [-2, 2]]), uniform(40, 2)
    model = jrb.as_model(lambda w, x: x @ w + np.float32([0.5, -0.5]), weights)
    audit = jrb.audit(model, x, None, jrb.Linf(20 / 255, None))
    points = brackets.from_a_sample(model, x, audit).points
    assert [point.label for point in points] == [f"{n}/255" for n in (5, 10, 20, 30, 40)]
    for point in points:
        exact = np.mean(np.abs(x @ weights[:, 0] + 0.5) > 3 * point.eps)
        assert (point.lower, point.upper) == pytest.approx((exact, exact))
    assert points[2][2:] == pytest.approx(audit.bracket)
    text = Page(jrb.report.audit_report(model, x, audit, name="<b>net").html).text
    assert all(part in text for part in ("<b>net", "up to 20/255", str(date.today())))
    assert "stability, not accuracy" in text
    assert "Clean accuracy" not in text


def test_the_feature_that_decides_is_first_and_frozen_ones_are_named():
    x, names = uniform(40, 3), ["weak", "strong", "fixed"]
    model = jrb.as_model(lambda x: x @ np.float32([1, -3, 2]))
    audit = jrb.audit(model, x, None, jrb.Linf([[0.1, 0.1, 0]], None))
    found = features.moved_features(model, x, audit, names)["features"]
    assert [row["name"] for row in found] == ["strong", "weak"]
    assert [row["effect"] for row in found] == pytest.approx([0.75, 0.25], abs=0.05)
    assert found[0]["up"] == (audit.broken & (audit.y == 1)).sum() == found[1]["down"]
    assert found[0]["median"] == pytest.approx(0.1, abs=0.01)
    assert features.frozen_features(audit, names) == ["fixed"]
