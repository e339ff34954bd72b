"""Reading pandas frames and series. pandas is optional: whoever passes one of its objects has imported it."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

# The columns of a frame by name: None for a number, or the categories. The first category is the baseline,
# and each other one becomes a column of 0 and 1.
Layout = dict[Hashable, tuple[Any, ...] | None]

_MAX_CATEGORIES = 1000
_NUMBERS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")


def is_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def check_same_rows(**arguments: Any) -> None:
    """Refuse tables whose indexes differ, since rows could be paired by label or by position."""
    tables = [(name, value) for name, value in arguments.items() if is_table(value)]
    for name, table in tables[1:]:
        first, index = tables[0][0], tables[0][1].index
        if len(table) == len(index) and not table.index.equals(index):
            # Equal labels get equal codes, whatever the dtypes of the indexes and even if they are missing.
            codes = index.to_flat_index().append(table.index.to_flat_index()).factorize()[0].reshape(2, -1)
            for row in np.flatnonzero(codes[0] != codes[1])[:1]:
                raise ValueError(
                    f"{name} must have the index of {first}, but its row {row} has the label "
                    f"{table.index[row]} where {first} has {index[row]}. To pair the rows by label pass "
                    f"{name}.loc[{first}.index], and to pair them by position pass {name}.to_numpy()."
                )


def _frame(name: str, table: Any) -> Any:
    frame = table.to_frame() if table.ndim == 1 else table
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"{name} must have distinct column names, but repeats {repeated!r}. Rename one.")
    return frame


def row_as_frame(value: Any, layout: Layout | None) -> Any:
    """A series that is labelled by the columns, such as frame.iloc[0], is one row. Others are unchanged."""
    # With one column, only a name in text counts as its label, since a number could be the label of a row.
    is_named = layout and (len(layout) > 1 or isinstance(next(iter(layout)), str))
    is_row = is_named and is_table(value) and value.ndim == 1
    return value.to_frame().T if is_row and all(label in value.index for label in layout or ()) else value


def layout_of(name: str, table: Any, categories: bool = False) -> Layout:
    """The layout of a table. Without `categories`, every column is to be read as numbers."""
    layout: Layout = {}
    for label, column in _frame(name, table).items():
        layout[label] = None
        if categories and column.dtype == "category":
            layout[label] = present = tuple(column.cat.remove_unused_categories().cat.categories)
            if len(present) > _MAX_CATEGORIES:
                raise ValueError(
                    f"column {label!r} of {name} must have at most {_MAX_CATEGORIES} categories, but has "
                    f"{len(present)}. Merge some, or drop the column."
                )
    return layout


def input_names(layout: Layout) -> tuple[str, ...]:
    """A name for each column of `to_array`."""
    names = []
    for label, categories in layout.items():
        names += [str(label)] if categories is None else [f"{label}={each}" for each in categories[1:]]
    return tuple(names)


def _numbers(place: str, column: Any) -> np.ndarray:
    from pandas.api.types import infer_dtype

    if column.dtype == "category":
        column = column.astype(object)
    if (kind := infer_dtype(column, skipna=True)) not in _NUMBERS:
        remedy = 'Convert it with pandas.to_numeric or, for labels in x, with .astype("category").'
        if kind.startswith(("date", "time", "period")):
            remedy = "Choose a unit, as in (column - column.min()).dt.total_seconds()."
        raise TypeError(f"{place} must hold real numbers, but holds {kind} values. {remedy}")
    narrow = kind == "boolean" or str(column.dtype).lower() in ("float32", "float16")
    return column.to_numpy(dtype=np.float32 if narrow else np.float64, na_value=np.nan)


def _indicators(place: str, column: Any, categories: tuple[Any, ...]) -> np.ndarray:
    import pandas

    codes = pandas.Index(categories).get_indexer(column.astype(object))
    missing = column.isna().to_numpy()
    if (unknown := (codes < 0) & ~missing).any():
        raise ValueError(
            f"{place} must hold only categories that the fit has seen, such as {list(categories[:5])}, but "
            f"holds {column[unknown].iloc[0]!r}. Drop those rows, or fit again with some of them."
        )
    return np.where(missing[:, None], np.nan, codes[:, None] == np.arange(1, len(categories))).astype("f4")


def to_array(name: str, table: Any, layout: Layout, allow_missing: bool = False) -> np.ndarray:
    """The columns that `layout` names, in its order, as [rows, inputs]. A missing value becomes NaN."""
    frame = _frame(name, table if table.ndim == 1 else table.loc[:, [each in layout for each in table]])
    if table.ndim == 1 and len(layout) == 1:
        frame = frame.set_axis(list(layout), axis=1)
    if absent := [label for label in layout if label not in frame.columns]:
        raise ValueError(
            f"{name} must have the columns {list(layout)}, but lacks {absent}. Add or rename them."
        )
    parts = [np.empty((len(frame), 0), np.float32)]
    for label, categories in layout.items():
        place, column = name if table.ndim == 1 else f"column {label!r} of {name}", frame[label]
        if not allow_missing and (missing := column.isna()).any():
            raise ValueError(
                f"{place} must be finite, but has missing values: {missing.sum()} in all, the first at the "
                f"label {missing.idxmax()}. Drop those rows from the whole table with dropna(), or fill them."
            )
        parts.append(
            _numbers(place, column) if categories is None else _indicators(place, column, categories)
        )
    return np.column_stack(parts)


def bound_by_input(bound: Any, layout: Layout, unbounded: float) -> list[Any]:
    """One bound on the slopes, as an entry for each column of `to_array`. Categories are never bounded.

    `bound` is a number, a sequence with an entry for each column of the frame, or a mapping from names.
    """
    if isinstance(bound, Mapping) or is_table(bound):
        if unknown := [label for label in dict(bound) if label not in layout]:
            raise ValueError(f"slopes must name columns of x, {list(layout)}, but names {unknown}.")
        bound = dict(bound)
    elif np.ndim(bound) == 0:
        bound = {label: bound for label, categories in layout.items() if categories is None}
    elif len(bound) == len(layout):
        bound = dict(zip(layout, bound, strict=True))
    else:
        raise ValueError(
            f"slopes must have one bound for each of the {len(layout)} columns of x, got {len(bound)}. Use "
            "None for a column without one."
        )
    entries = []
    for label, categories in layout.items():
        if categories is not None and bound.get(label) not in (None, unbounded):
            raise ValueError(
                f"slopes must not bound the categorical column {label!r}, got {bound[label]}. Pass None for "
                "it, or replace it by numbers, such as column.cat.codes."
            )
        entries += [bound.get(label)] * (1 if categories is None else len(categories) - 1)
    return entries
