import io

from fontTools.ttLib import TTFont
from matplotlib.figure import Figure

from skyablate.report.plots.style import use_report_style


def test_use_report_style_embeds_a_font_without_layout_tables(monkeypatch):
    saved_tables, original_save = [], TTFont.save

    def record_tables(font, *arguments, **keywords):
        saved_tables.extend(font.keys())
        original_save(font, *arguments, **keywords)

    monkeypatch.setattr(TTFont, "save", record_tables)
    with use_report_style():
        figure = Figure()
        figure.text(0, 0, "AVATAR office")
        figure.savefig(io.BytesIO(), format="pdf")
    assert "glyf" in saved_tables
    assert not {"GPOS", "GSUB"} & set(saved_tables)
