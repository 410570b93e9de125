"""Labels of groups, clusters and classes as Python objects, which are equal only where the labels are."""

import datetime
from typing import Any

import numpy as np

from likelihax.support.extras import optional


def as_labels(values: Any) -> np.ndarray:
    """An array of objects in the shape of `values`, which may be a list, an array, or a series of any library."""
    if getattr(getattr(values, "dtype", None), "time_unit", None) == "ns":
        values = times_in_pandas(values)
    if hasattr(values, "to_list"):
        labels = np.fromiter(values.to_list(), object, len(values))
    else:
        labels = np.asarray(values, object)
    if datetime.datetime in set(map(type, labels.ravel().tolist())):
        return np.frompyfunc(_unambiguous, 1, 1)(labels)
    return labels


def times_in_pandas(series: Any) -> Any:
    """A polars or narwhals series of times or durations as one of pandas. Python's own types stop at microseconds."""
    times, zone = optional("pandas").Series(series.to_numpy()), getattr(series.dtype, "time_zone", None)
    return times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times


def with_categories(series: Any) -> Any:
    """A pandas series of an Arrow dictionary, which has no `.cat`, as a categorical one. Anything else as it is."""
    arrow_type = getattr(getattr(series, "dtype", None), "pyarrow_dtype", None)
    return series.array.__arrow_array__().to_pandas() if hasattr(arrow_type, "index_type") else series


def _unambiguous(label: Any) -> Any:
    """The label, with a fixed UTC offset if it is in the hour that comes twice when the clocks go back.

    Within one time zone, Python would take the two times to be equal.
    """
    if type(label) is datetime.datetime and label.fold and (offset := label.utcoffset()) is not None:
        return label.astimezone(datetime.timezone(offset))
    return label
