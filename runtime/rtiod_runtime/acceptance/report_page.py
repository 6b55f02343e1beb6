"""Renders a report as one self-contained HTML file, with thumbnails of the successes and errors."""

import base64
from collections.abc import Container, Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple, get_args

import cv2
import numpy as np

from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.acceptance.matching import NO_CLASS, AnnotatedImage
from rtiod_runtime.model_store.report import Report
from rtiod_runtime.utils.images import encode_image, resize_image

_MAX_FIGURES_PER_HEADING = 24
_THUMBNAIL_SIDE = 112
_STYLE = """body{font:15px system-ui,sans-serif;margin:1em auto;max-width:62em;padding:0 1em;overflow-wrap:anywhere}
table{border-collapse:collapse;overflow-wrap:normal;margin:1em 0}
td,th{border-bottom:1px solid #8884;padding:.3em .6em;text-align:left}
div{overflow-x:auto}figure{display:inline-block;margin:0 4px 8px 0;vertical-align:top;width:104px}
img{width:100%}figcaption{font-size:12px}"""

_Heading = Literal["Missed", "Confused", "False alarms", "Learned"]


class _Figure(NamedTuple):
    heading: _Heading
    caption: str
    image: AnnotatedImage
    xyxy: np.ndarray


def render_report_page(report: Report) -> str:
    created = report.created[:16].replace("T", " ")
    paragraphs = [
        f"Made from version {report.parent} and {report.source}, by the {report.step} step, {created} UTC.",
        f"Rejected because {report.reason}." if report.reason else "It passed the acceptance test.",
        *report.warnings,
        *(f"Not checked: {gap}." for gap in report.unchecked),
    ]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        '<meta name="color-scheme" content="light dark">',
        f"<title>Version {report.version}</title><style>{_STYLE}</style><h1>Version {report.version}</h1>",
        *(_render_element("p", paragraph) for paragraph in paragraphs),
    ]
    for header, *rows in report.format_tables():
        parts += [
            "<div><table>",
            _render_row("th", header),
            *(_render_row("td", row) for row in rows),
            "</table></div>",
        ]
    return "\n".join([*parts, report.figures_html])


def render_figures(comparisons: Sequence[Comparison], class_names: Sequence[str]) -> str:
    """Return HTML with thumbnails of the taught objects, their false alarms, and the objects that were lost."""
    taught_labels = {label for comparison in comparisons for label in comparison.taught_labels}
    figures = [figure for each in comparisons for figure in _collect_figures(each, class_names, taught_labels)]
    parts = []
    for heading in get_args(_Heading):
        if members := [figure for figure in figures if figure.heading == heading]:
            indices = np.linspace(0, len(members), min(len(members), _MAX_FIGURES_PER_HEADING), False, dtype=int)
            suffix = f" ({len(indices)} shown)" if len(indices) < len(members) else ""
            parts.append(_render_element("h2", f"{heading}: {len(members)}{suffix}"))
            parts += [_render_figure(members[index]) for index in indices]
    return "\n".join(parts)


def _collect_figures(comparison: Comparison, names: Sequence[str], taught_labels: Container[int]) -> Iterator[_Figure]:
    after, was_found = comparison.after, comparison.before.reported == comparison.before.labels
    for index, reported in enumerate(after.reported if comparison.images else ()):
        label, location = after.labels[index], (comparison.images[after.image_indices[index]], after.xyxy[index])
        if label == NO_CLASS:
            if reported in taught_labels or (comparison.is_negative_set and reported != NO_CLASS):
                yield _Figure("False alarms", names[reported], *location)
        elif label in comparison.taught_labels if comparison.taught_labels else was_found[index] and reported != label:
            if reported in (label, NO_CLASS):
                yield _Figure("Learned" if reported == label else "Missed", names[label], *location)
            else:
                yield _Figure("Confused", f"{names[label]}, seen as {names[reported]}", *location)


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _render_row(cell_tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(_render_element(cell_tag, cell) for cell in cells)}</tr>"


def _render_figure(figure: _Figure) -> str:
    top_left, bottom_right = figure.xyxy[:2], figure.xyxy[2:]
    side = int(1.5 * (bottom_right - top_left).max()) + 2
    crop = cv2.getRectSubPix(figure.image.read(), (side, side), ((top_left + bottom_right) / 2).tolist())
    jpeg = base64.b64encode(encode_image(resize_image(crop, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE))).decode()
    caption = _render_element("figcaption", figure.caption)
    return f'<figure><img src="data:image/jpeg;base64,{jpeg}" alt="">{caption}</figure>'
