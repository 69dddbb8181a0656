"""Versioned pickles for the data types, so that a saved one outlives changes to the classes."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

VERSION = 1


def dump_fields(data: Any) -> dict[str, Any]:
    """Return a dataclass's fields, and the format's version, as a plain dict."""
    return {"version": VERSION, **{field.name: getattr(data, field.name) for field in fields(data)}}


def load_fields(data: Any, saved: dict[str, Any]) -> None:
    """Fill a frozen dataclass from the result of `dump_fields`."""
    if saved["version"] > VERSION:
        raise ValueError(
            f"this {type(data).__name__} was pickled in format {saved['version']}, and this "
            f"envtools reads formats up to {VERSION}: upgrade envtools"
        )
    for field in fields(data):
        object.__setattr__(data, field.name, saved.get(field.name))  # optional fields may be absent
