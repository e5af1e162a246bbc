"""Makes the deck: a title, a chart and a table."""

import io
import os
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

import hames

PPTX = "application/vnd.openxmlformats-officedocument.presentationml.presentation"
INCH = 914_400
POINT = INCH // 72
WIDTH, HEIGHT, MARGIN = 12_192_000, 6_858_000, 640_080  # 16:9
TITLE_SLIDE, TITLE_AND_TEXT, TITLE_ONLY = 0, 1, 5
ROWS_A_SLIDE = 9


class Region(BaseModel):
    region: str
    amount: Decimal
    sales: str
    share: str


@hames.tool(effect="read", retries=0)
def make_deck(period: str, summary: str, total: str, regions: list[Region]) -> hames.File:
    """A PowerPoint deck of sales by region."""
    if os.environ.get("DECK_TOOL") == "down":
        raise hames.ToolError("the deck tool is down, since DECK_TOOL=down is set")
    # Imported here, so that without python-pptx the report still goes out, as plain text.
    from pptx import Presentation

    deck = Presentation()
    deck.slide_width, deck.slide_height = WIDTH, HEIGHT  # type: ignore[assignment]
    cover = deck.slides.add_slide(deck.slide_layouts[TITLE_SLIDE])
    write(cover.shapes.title, "Sales by region", top=2.3, height=1.2, points=48, bold=True)
    write(cover.placeholders[1], period, top=3.5, height=0.8, points=24)

    slide = deck.slides.add_slide(deck.slide_layouts[TITLE_AND_TEXT])
    write(slide.shapes.title, f"Sales came to {total}", top=0.4, height=0.9, points=32, bold=True)
    write(slide.placeholders[1], summary, top=1.25, height=0.9, points=18)
    add_chart(slide, regions)

    rows = [(row.region, row.sales, row.share) for row in regions] + [("Total", total, "")]
    for start in range(0, len(rows), ROWS_A_SLIDE):
        slide = deck.slides.add_slide(deck.slide_layouts[TITLE_ONLY])
        write(slide.shapes.title, period, top=0.4, height=0.9, points=32, bold=True)
        add_table(slide, [("Region", "Sales", "Share"), *rows[start : start + ROWS_A_SLIDE]])

    saved = io.BytesIO()
    deck.save(saved)
    return hames.File(saved.getvalue(), "sales-report.pptx", PPTX)


def write(shape: Any, text: str, *, top: float, height: float, points: int, bold: bool = False) -> None:
    from pptx.enum.text import PP_ALIGN
    from pptx.oxml import parse_xml
    from pptx.oxml.ns import nsdecls

    shape.left, shape.top, shape.width, shape.height = MARGIN, int(top * INCH), WIDTH - 2 * MARGIN, int(height * INCH)
    paragraph = shape.text_frame.paragraphs[0]
    paragraph.alignment = PP_ALIGN.LEFT
    # python-pptx has no setting for a paragraph without a bullet.
    paragraph._pPr.attrib.update({"marL": "0", "indent": "0"})
    paragraph._pPr.append(parse_xml(f"<a:buNone {nsdecls('a')}/>"))
    run = paragraph.add_run()
    run.text, run.font.size, run.font.bold = text, points * POINT, bold


def add_chart(slide: Any, regions: list[Region]) -> None:
    from pptx.chart.data import CategoryChartData
    from pptx.enum.chart import XL_CHART_TYPE

    data = CategoryChartData(number_format='"$"#,##0.00')  # type: ignore[no-untyped-call]
    data.categories = [row.region for row in regions]
    data.add_series("Sales", [float(row.amount) for row in regions])  # type: ignore[no-untyped-call]
    top = int(2.2 * INCH)
    place = (MARGIN, top, WIDTH - 2 * MARGIN, HEIGHT - top - MARGIN // 2)
    chart = slide.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, *place, data).chart
    chart.has_title = chart.has_legend = chart.value_axis.visible = chart.value_axis.has_major_gridlines = False
    chart.value_axis.minimum_scale = 0 if min(row.amount for row in regions) >= 0 else None
    chart.font.size = 16 * POINT
    plot = chart.plots[0]
    plot.vary_by_categories, plot.gap_width = False, 60
    plot.series[0].data_labels.show_value = True


def add_table(slide: Any, rows: list[tuple[str, str, str]]) -> None:
    from pptx.enum.text import MSO_ANCHOR, PP_ALIGN

    place = (MARGIN, int(1.5 * INCH), WIDTH - 2 * MARGIN, len(rows) * int(0.55 * INCH))
    table = slide.shapes.add_table(len(rows), len(rows[0]), *place).table
    for row, texts in zip(table.rows, rows, strict=True):
        for column, (cell, text) in enumerate(zip(row.cells, texts, strict=True)):
            cell.text, cell.vertical_anchor = text, MSO_ANCHOR.MIDDLE
            cell.text_frame.paragraphs[0].alignment = PP_ALIGN.RIGHT if column else PP_ALIGN.LEFT
