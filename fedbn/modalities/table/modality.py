"""Tables: one float32 vector for each row, built from numeric and categorical columns."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fedbn.errors import FedbnError
from fedbn.modalities.base import Modality
from fedbn.modalities.table.decoder import TableDecoder
from fedbn.readers.names import validate_distinct_names
from fedbn.task_types.base import DataTable


class TableModality(Modality):
    name = "table"
    decoder_class = TableDecoder
    shape_axes = ("features",)
    config_keys = ("features", "categories")
    defaults: ClassVar[Mapping[str, Any]] = {"min_steps": 5, "weight_decay": 0.01, "norm_lr_scale": 5}

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (len(get_numeric_mask(self.table)),)

    @property
    def measurement_names(self) -> list[str | None]:
        numeric_columns = (column for column in self.input_columns if column not in self.table["categories"])
        return [next(numeric_columns) if is_numeric else None for is_numeric in get_numeric_mask(self.table)]

    def validate_config(self) -> None:
        if not self.input_columns:
            raise FedbnError("a table needs features, the names of its input columns")
        for column, values in self.table["categories"].items():
            if not values:
                raise FedbnError(f"categories.{column} is empty: list the values of that column")
            validate_distinct_names(f"categories.{column}", values)
        shape = self.table["shape"]
        if shape and shape not in ([len(self.input_columns)], list(self.input_shape)):
            raise FedbnError(f"shape {shape} does not match features: a table needs no shape, so remove it")
        super().validate_config()


def get_numeric_mask(table: DataTable) -> list[bool]:
    """Return, for each input index, True for a numeric column and False for an entry of a one-hot encoding."""
    mask: list[bool] = []
    for feature in table["features"]:
        categories = table["categories"].get(feature)
        mask += [False] * len(categories) if categories else [True]
    return mask
