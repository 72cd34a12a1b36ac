"""Builders of `document.Table`, which every writer can render."""
