"""Labels of any type, in any kind of frame, stay as distinct as they were."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import likelihax as lhx
from tests.cases import close

GROUP = np.arange(40) % 4
Y = GROUP + np.random.default_rng(0).normal(size=40)
LABELS = {
    "as the clocks go back": pa.array((1603584000 + 3600 * GROUP) * 10**6, pa.timestamp("us", "Europe/Berlin")),
    "nanoseconds apart": pa.array(10**18 + GROUP, pa.timestamp("ns", "Europe/Berlin")),
    "durations": pa.array(GROUP, pa.duration("ns")),
    "dates": pa.array([datetime.date(2020, 1, 1 + day) for day in GROUP.tolist()]),
    "dictionary": pa.DictionaryArray.from_arrays(GROUP, list("dcba"), ordered=True),
}
FRAMES = {
    "pyarrow": lambda table: table,
    "polars": pl.from_arrow,
    "arrow in pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("labels", LABELS)
def test_distinct_labels_are_distinct_groups_levels_and_clusters(labels, kind):
    frame, model = FRAMES[kind](pa.table({"g": LABELS[labels], "y": Y})), lhx.GLM("gaussian")
    means = (np.bincount(GROUP, Y) / 10)[GROUP]
    close(np.sort(lhx.fit_frame(model, "y ~ 1", frame, by="g").result.params.intercept), np.unique(means))
    close(lhx.fit_frame(model, "y ~ C(g)", frame).predict(frame), means)
    assert "(4 clusters)" in lhx.fit_frame(model, "y ~ 1", frame).with_errors("HC1", clusters="g").summary()
    assert len(lhx.grouped(Y, frame["g"]).labels) == 4
    result = lhx.fit(lhx.Gaussian(), None, Y)
    close(*(lhx.sandwich(lhx.Gaussian(), result, Y, clusters).cov for clusters in (frame["g"], GROUP)))


def test_a_parquet_file_read_with_arrow_types_keeps_its_categories_and_their_order():
    file = io.BytesIO()
    pd.DataFrame({"y": Y, "g": pd.Categorical.from_codes(GROUP, list("dcba"), ordered=True)}).to_parquet(file)
    frame = pd.read_parquet(file, dtype_backend="pyarrow")
    assert lhx.fit_frame(lhx.GLM("gaussian"), "y ~ g", frame).result.names[0] == "coef[g[T.c]]"
    assert lhx.Classifier(lhx.Ordinal()).fit(frame[["y"]], frame.g).result_.names[1] == "thresholds[d|c]"
