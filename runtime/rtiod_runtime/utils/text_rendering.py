"""Rasterises text in any script. OpenCV's fonts lack most scripts, and a vehicle's computer may have no font at all."""

import io
import shutil
import subprocess
from functools import cache, lru_cache
from itertools import groupby
from threading import Lock

import noto_cjk_sans_jp_regular
import numpy as np
import pymupdf_fonts
from PIL import Image, ImageDraw, ImageFont

from rtiod_runtime.errors import escape_unprintable

_FIRA = "FiraGO"  # Latin, Greek, Cyrillic, Arabic, Hebrew, Devanagari, Thai and Georgian
_CJK = str(noto_cjk_sans_jp_regular.FONT_PATH)  # Chinese, Japanese and Korean
_JOINERS = "\u200c\u200d"  # invisible, but they change the shapes of Persian and Indic letters
_UNASSIGNED = "\U0010ffff"
_FREETYPE_LOCK = Lock()  # a font cannot be used by two threads at once


@lru_cache(maxsize=2048)
def render_text_mask(text: str, size: int) -> np.ndarray:
    """Return the glyph coverage, uint8 [height, width]. The height depends on `size` alone."""
    text = "".join(character if character in _JOINERS else escape_unprintable(character) for character in text)
    with _FREETYPE_LOCK:
        runs = [(_load_font(name, size), "".join(run)) for name, run in groupby(text, _select_font)]
        widths = [round(font.getlength(run)) for font, run in runs]
        image = Image.new("L", (max(1, sum(widths)), round(1.45 * size)))
        for index, (font, run) in enumerate(runs):
            ImageDraw.Draw(image).text((sum(widths[:index]), round(1.1 * size)), run, 255, font, anchor="ls")
    return np.asarray(image)


@cache
def _select_font(character: str) -> str:
    """Return a bundled font that has `character`, or else a system font."""
    if character in _JOINERS:
        return _FIRA
    for name in (_FIRA, _CJK):
        if _render_glyph(name, character) != _render_glyph(name, _UNASSIGNED):
            return name
    if not shutil.which("fc-match"):
        return _FIRA
    query = ["fc-match", "--format=%{file}", f":charset={ord(character):x}:scalable=true:color=false"]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout or _FIRA


def _render_glyph(font: str, character: str) -> bytes:
    """Render without shaping, which would put a dotted circle under a lone vowel sign."""
    return bytes(_load_font(font, 16, ImageFont.Layout.BASIC).getmask(character))


@lru_cache(maxsize=32)
def _load_font(name: str, size: int, layout: ImageFont.Layout | None = None) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(
        io.BytesIO(pymupdf_fonts.myfont("figo")) if name == _FIRA else name, size, layout_engine=layout
    )
