import collections
import dataclasses
import datetime
import io
import json
import math
import os
import pathlib
import pickle
import typing
import warnings
import zipfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from likelihax.interop.codec import Decoder, Encoder
from tests.cases import D8, assert_d8, close, quietly
from tests.models.test_contract import MODELS

VERSION_1 = pathlib.Path(__file__).parent / "version_1"
KNOTS = [4.0]
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "dose (mg)": np.linspace(1, 9, 120),
        "arm": np.resize(["甲", "b", "<c>"], 120),
        "visit": np.resize([1, 1, 2, 5], 120),
        "day": pd.to_datetime(np.resize(["2020-01-01"] * 5 + ["2020-06-01"] * 5, 120)).tz_localize("Europe/Oslo"),
        "cured": np.where(RNG.random(120) < 0.5, "yes", "no"),
        "count": RNG.poisson(3, 120),
    }
).assign(band=lambda frame: pd.cut(frame["count"], [-1, 2, 99]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.npz"


@pytest.fixture
def again(path):
    def again(fitted, like=None):
        lhx.save(path, fitted)
        return lhx.load(path, like)

    return again


def identical(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other) and one.summary() == other.summary()
    chex.assert_trees_all_equal(one, other, strict=True)


def test_a_fit_keeps_what_inference_needs(again):
    options = {"penalty": lhx.ridge(1.0), "constraints": {"coef[甲]": lhx.interval(-math.inf, 5)}}
    result = lhx.fit(lhx.Logistic(), None, D8, names={"coef": ["甲"]}, **options)
    loaded = again(result)
    identical(loaded, result)
    close(*(lhx.influence(lhx.Logistic(), fit, D8).coef for fit in (loaded, result)), 0)


def test_a_batch_with_failures_in_float32(again):
    with quietly():
        result = lhx.fit_batch(lhx.Gaussian(), None, np.float32([[1, 2], [3, 3], [np.nan, 1]]))
    identical(again(result), result)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_and_its_parameters_can_be_described(name):
    model, data = MODELS[name]
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape), jax.eval_shape(lambda: model.init(data)))
    encode = Encoder()
    text = json.dumps(encode((model, params)))
    assert '"own"' not in text and '"record"' not in text
    assert repr(Decoder(encode.arrays)(json.loads(text), (model, None))) == repr((model, params))


class Point(typing.NamedTuple):
    x: typing.Any
    y: typing.Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    value: typing.Any
    unit: str = dataclasses.field(metadata={"static": True})


def test_own_classes_come_back_through_like(again, path):
    def loglik(p, _):
        return -((p["z"].x - 1) ** 2) - (p["z"].y[0] - 2) ** 2

    start = collections.OrderedDict(z=Point(0.0, [0.0, "text", None]), a={3: None})
    result = lhx.fit(loglik, start, None)
    assert again(result).params["z"].y == [2, "text", None] and again(result).names == result.names
    identical(again(result, start), result)
    with pytest.raises(ValueError, match="like has a tuple where the file has a Point"):
        lhx.load(path, {"z": (0, 0)})

    result = lhx.fit(lambda p, _: -((p.value - 1) ** 2), Scaled(0.0, "kg"), None)
    with pytest.raises(ValueError, match="your own Scaled.*like="):
        again(result)
    assert lhx.load(path, result).params == Scaled(1, "kg")


def test_estimators_predict_as_before(again):
    X = FRAME[["dose (mg)", "arm", "band"]]
    classifier = lhx.Classifier(lhx.NaiveBayes(lhx.Gaussian()), loss=[[0, 1], [2, 0]]).fit(X, FRAME.cured)
    loaded = again(classifier)
    assert (
        loaded.predict(X).tolist() == classifier.predict(X).tolist() and vars(loaded).keys() == vars(classifier).keys()
    )
    assert repr(loaded.get_params()) == repr(classifier.get_params())
    close(loaded.predict_proba(X), classifier.predict_proba(X), 0)
    with pytest.raises(ValueError, match="never saw"):
        loaded.predict(X.assign(arm="new"))
    with pytest.raises(ValueError, match="not fitted"):
        again(lhx.Regressor(lhx.GLM("poisson")))


def test_a_model_with_a_function_opens_without_it_and_predicts_with_it(again):
    model = lhx.MaxEnt(lambda x, y: y * jnp.append(x, 1), 2)
    classifier = lhx.Classifier(model).fit(D8[0][:, None], D8[1])
    bare = again(classifier)
    with pytest.raises(ValueError, match="your own <lambda>.*like="):
        bare.predict([[1]])
    close(again(bare, model).predict_proba([[1]]), [0.25, 0.75])


def test_a_formula_keeps_its_centres_knots_categories_and_groups(again):
    calls = []

    def halved(x):
        calls.append(1)
        return x / 2

    formula = (
        "cured ~ bs(`dose (mg)`, knots=KNOTS, degree=1) + C(arm, contr.sum) + C(visit) + band + center(halved(count))"
    )
    fitted, new = lhx.fit_frame(lhx.Logistic(), formula, FRAME, by="day"), FRAME.iloc[[105, 3]]
    calls.clear()
    loaded = again(fitted, {"halved": halved})
    assert loaded.summary() == fitted.summary() and loaded.groups == fitted.groups and not calls
    close(loaded.predict_proba(new), fitted.predict_proba(new), 0)
    chex.assert_trees_all_equal(loaded.data(FRAME), fitted.data(FRAME))
    with pytest.raises(ValueError, match="never saw"):
        loaded.predict(new.assign(visit=3))
    with pytest.raises(ValueError, match="your own halved.*like="):
        again(fitted).predict(new)


@pytest.mark.parametrize(
    "key", [datetime.date(2020, 1, 2), pd.Period("2020-03"), pd.Timedelta(1), b"\xff", 2**70, -math.inf, np.str_("a")]
)
def test_labels_of_any_common_type(key):
    encode = Encoder()
    back = Decoder(encode.arrays)(json.loads(json.dumps(encode.data(key), allow_nan=False)))
    assert back == key and type(back) is type(key)


def rewritten(path, edit):
    with zipfile.ZipFile(VERSION_1 / "fit.npz") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, edit(name, source.read(name)))
    return path


def test_cut_damaged_foreign_and_newer_files_say_which_they_are(path):
    whole = (VERSION_1 / "fit.npz").read_bytes()
    flipped = whole.index(np.float64(lhx.load(VERSION_1 / "fit.npz").loglik).tobytes())
    for content in [
        *(whole[:size] for size in (0, 3, 35, 500, len(whole) - 1)),
        whole[:flipped] + b"?" + whole[flipped + 1 :],
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short or damaged"):
            lhx.load(path)
    other = io.BytesIO()
    np.savez(other, x=[1])
    for content in (b"a,b\n1,2\n", pickle.dumps({"a": 1}), other.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a likelihax file"):
            lhx.load(path)
    with pytest.raises(ValueError, match="newer likelihax, in format version 4"):
        lhx.load(rewritten(path, lambda _, data: data.replace(b'"format_version": 1', b'"format_version": 4')))
    with pytest.raises(ValueError, match="damaged.*Popen"):
        lhx.load(rewritten(path, lambda _, data: data.replace(b"LinearParams", b"Popen")))


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_pickle_inside_the_file_is_never_run(path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([MakesAFile(path.with_name("ran"))]))
    with pytest.raises(ValueError, match="damaged"):
        lhx.load(rewritten(path, lambda name, data: pickled.getvalue() if name == "0.npy" else data))
    assert not path.with_name("ran").exists()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        lhx.save(path, lhx.load(VERSION_1 / "fit.npz"))
    with pytest.raises(ValueError, match="save takes a Fit"):
        lhx.save(path, lhx.Logistic())
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "old"


def test_the_files_of_format_version_1():
    """These files are never written again. The values are those of the cases D8, G4 and P6."""
    result = lhx.load(VERSION_1 / "fit.npz")
    assert_d8(result)
    assert result.names == ("coef[dose]", "intercept")

    batch = lhx.load(VERSION_1 / "batch.npz")
    assert batch.status.tolist() == [lhx.Status.CONVERGED, lhx.Status.UNBOUNDED]
    close([batch[0].params["mean"], batch[0].params["var"]], [3, 5])
    close(batch[0].conf_int()[0]["var"], 5 * np.exp(-1.959964 / 2**0.5))

    classifier = lhx.load(VERSION_1 / "classifier.npz")
    new = pd.DataFrame({"x": [4], "mark": ["yes"]})
    close(classifier.predict_proba(new), [1 - 0.947915, 0.947915])
    assert classifier.predict(new).tolist() == ["second"]

    close(lhx.load(VERSION_1 / "regressor.npz").predict([[1]]), np.exp(0.168186 + 0.360752), 1e-5)

    fitted = lhx.load(VERSION_1 / "frame_fit.npz")
    new = pd.DataFrame({"x": [1], "arm": ["b"], "site": ["south"]})
    close(fitted.predict(new), 6 * np.exp(0.168186 + 0.360752), 1e-4)
    assert fitted.groups == ["north", "south"] and fitted.n_dropped == 1


@pytest.mark.parametrize(
    ("version", "expected"), [(1, [-0.028322509583, 0.342476552281]), (2, [0.020186307731, 0.341030193923])]
)
def test_saved_terms_predict_what_they_did_when_they_were_saved(version, expected, again):
    """Splines, a scaled polynomial, contrasts, a sum of booleans and exp10. These files are never written again."""
    fitted = lhx.load(VERSION_1.with_name(f"version_{version}") / "terms.npz")
    new = pd.DataFrame({"x": [2, 3.5], "z": [0.5, 1.5], "k": [3, 1], "b": [True, False], "c": True, "g": ["c", "a"]})
    close(fitted.predict(new), expected, 1e-10)
    close(again(fitted).predict(new[1:]), expected[1], 1e-10)


def test_a_saved_term_that_reads_other_rows_is_reported():
    new = pd.DataFrame({"x": [2.0], "g": ["a"]})
    with pytest.warns(UserWarning, match="hold only if the rows are exactly those that were fitted"):
        assert lhx.load(VERSION_1 / "unremembered.npz").predict(new)[0] in ("yes", "no")
    with pytest.raises(ValueError, match="reads other rows"):
        lhx.load(VERSION_1.with_name("version_2") / "unremembered.npz").predict(new)


def test_float64_files_keep_their_digits_and_predict_with_x64_off():
    with jax.enable_x64(False), warnings.catch_warnings(action="ignore", category=UserWarning):
        fitted = lhx.load(VERSION_1 / "frame_fit.npz")
        mean = fitted.predict(pd.DataFrame({"x": [1], "arm": ["a"], "site": ["north"]}))
    assert fitted.result.params.coef.dtype == np.float64
    close(mean, np.exp(0.168186 + 0.360752), 1e-5)


def test_a_file_keeps_the_columns_the_reachable_bounds_and_that_a_blend_is_no_likelihood(again):
    X, y = FRAME[["dose (mg)", "count"]], FRAME.cured == "yes"
    model, bounds = lhx.blend(lhx.GDA("tied_diag"), 0.5), {"mean": lhx.positive()}
    result = lhx.fit(model, None, (X, y), constraints=bounds)
    identical(loaded := again(result), result)
    assert np.isnan(loaded.aic) and loaded.to_frame().pvalue.notna().sum() == 4
    close(model.predict_proba(loaded.params, X.iloc[:, ::-1]), model.predict_proba(result.params, X), 0)
