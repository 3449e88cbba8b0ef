"""Reads a state or context column as numbers, or as the codes of its categories."""

from collections.abc import Sequence

import numpy as np

from mf_scale.data.coded import Columns
from mf_scale.data.labels import warn_of_spellings
from mf_scale.data.schema import Column, Layout
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.tables.columns.encoders import FittedLabelEncoder, LabelEncoder, TooManyLabels
from mf_scale.tables.columns.lists import number_list_width
from mf_scale.tables.columns.numbers import NotANumber, NumberReader
from mf_scale.tables.columns.retry import ColumnTypes, ReadAgain
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.guessing.dates import are_dates
from mf_scale.tables.guessing.labels import OR_CATEGORICAL, require_categories
from mf_scale.tables.guessing.numbers import is_number

MAX_CATEGORIES = 100


class Feature:
    """A column of a log. It is read as numbers until a word appears, and then as categories."""

    def __init__(
        self, name: str, layout: Layout, types: ColumnTypes, most: int = MAX_CATEGORIES
    ) -> None:
        self.name, self._is_declared, self._types = name, name in layout.categorical, types
        self._may_hold_lists = name in layout.state
        self._is_item_of_list = name not in layout.state + layout.context
        self._numbers, self._has_read = NumberReader(OR_CATEGORICAL), False
        remedy = "leave out an identifier, which nothing can be learned from, or merge rare values"
        self._encoder = LabelEncoder(name, types, most, remedy)
        self._counts = np.zeros(most)

    @property
    def _is_text(self) -> bool:
        return self._is_declared or self.name in self._types.text

    @property
    def levels(self) -> tuple[str, ...] | None:
        return tuple(self._encoder.labels) if self._is_text else None

    def read(self, cells: Cells) -> np.ndarray:
        if cells.is_categorical and not self._is_text:
            self._turn_to_text(None)
        self._is_declared |= cells.is_categorical
        try:
            values = self._codes(cells) if self._is_text else self._numbers(cells)
        except NotANumber as error:
            if self._is_item_of_list:
                raise
            if width := number_list_width(cells):
                self._turn_to_lists(cells, width)
            self._turn_to_text(error)
            values = self._codes(cells)
        self._has_read = True
        return values

    def check(self, values: np.ndarray | None = None, or_declare: str = OR_CATEGORICAL) -> None:
        """Refuse text that is probably numbers. Context passes its `values`, one for each step."""
        if self._is_text and not self._is_declared:
            counts = self._counts if values is None else self._counted(values)
            encoder, word_error = self._encoder, self._types.text[self.name]
            require_categories(encoder.labels, counts, encoder.error, word_error)
            if are_dates(encoder.labels):
                warn(
                    f"column {self.name!r} holds dates, which are read as categories that later data "
                    f"will not have; leave it out{or_declare}.",
                    DataWarning,
                )
        warn_of_spellings(f"column {self.name!r}", self.levels or ())

    def _turn_to_lists(self, cells: Cells, width: int) -> None:
        if not self._may_hold_lists:
            problem = f"is a list; give each number its own column{OR_CATEGORICAL}."
            raise cells.error(cells.is_given().argmax(), problem)
        self._types.widths[self.name] = width
        raise ReadAgain

    def _turn_to_text(self, word_error: InputError | None) -> None:
        self._types.text[self.name] = word_error
        if self._has_read:
            raise ReadAgain

    def _codes(self, cells: Cells) -> np.ndarray:
        try:
            codes = self._encoder(cells)
        except TooManyLabels:
            if self._is_declared:
                raise
            labels, word_error = self._encoder.labels, self._types.text[self.name]
            if word_error and 2 * sum(map(is_number, labels)) > len(labels):
                raise word_error from None
            require_categories(labels, np.ones(len(labels)), self._encoder.error, word_error)
            raise
        if not self._is_declared:
            self._counts += self._counted(codes)
        return codes

    def _counted(self, codes: np.ndarray) -> np.ndarray:
        return np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=len(self._counts))


class FittedFeature:
    """A column that a model was fitted on. Any number of new categories is accepted."""

    def __init__(self, fitted: Column) -> None:
        self._encoder = None if fitted.levels is None else FittedLabelEncoder(fitted.levels)
        self.name, self.read = fitted.name, self._encoder or NumberReader()

    @property
    def levels(self) -> tuple[str, ...] | None:
        return None if self._encoder is None else tuple(self._encoder.labels)

    def check(self, values: np.ndarray | None = None) -> None:
        """The fit has decided what the column holds."""


Features = Sequence[Feature | FittedFeature]


def columns_of(features: Features, missing: np.ndarray) -> Columns:
    pairs = zip(features, missing, strict=True)
    return tuple(Column(each.name, each.levels, bool(count)) for each, count in pairs)
