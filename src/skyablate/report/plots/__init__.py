"""The plots of a report: `charts` and `side_by_side` draw them, and `renderer` selects and saves them."""
