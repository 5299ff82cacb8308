"""An audit as one HTML page that holds all its pictures. The template escapes every name."""

import os
from importlib import resources

import jinja2

from ringdance.audit.findings import Audit, Finding
from ringdance.reports.thumbnails import picture_address, to_picture

MOST_SHOWN = 200
"""Of each kind of finding."""


def render(audit: Audit) -> bytes:
    """Make the page."""
    shown = {kind: findings[:MOST_SHOWN] for kind, findings in audit.findings.items()}
    wanted = {image for rows in shown.values() for row in rows for image in _images_of(row, audit)}
    pictures = {}
    for numbers, inputs in audit.images.inputs(wanted):
        for number, image in zip(numbers.tolist(), inputs, strict=True):
            pictures[number] = picture_address(to_picture(image, audit.preprocessing))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    home = os.path.commonpath(list(map(os.path.dirname, audit.images.paths)))
    page = environment.from_string(template).render(
        audit=audit, shown=shown, pictures=pictures, home=home and f"{home}/"
    )
    return page.encode(errors="backslashreplace")


def _images_of(finding: Finding, audit: Audit) -> list[int]:
    if finding.other is not None:
        return [finding.image, finding.other]
    labels = audit.label_of(finding.image), finding.suggested
    return [finding.image, *(audit.typical[label] for label in labels if label in audit.typical)]
