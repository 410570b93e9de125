"""What a term means: its own dtypes, its gaps, what it learns, and which rows it reads."""

import datetime
import unicodedata

import formulaic.transforms
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import likelihax as lhx
from tests.cases import close, flat, quietly

NORMAL, NAN = lhx.GLM("gaussian"), float("nan")
L8 = {"x": [1, 2, 3, 4, 5, 6, 7, 8], "y": [3, 4, 8, 9, 10, 14, 15, 17], "z": [1, 0, 0, 1, 1, 0, 1, 0]}
GAPPY = [1.0, NAN, 2, 8, 5, 7, 3, 9]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["pandas", "polars"])
def make(request):
    """L8, with these columns changed."""

    def pandas_frame(**columns):
        frame = pd.DataFrame(L8 | columns)
        return frame.set_axis([7, 7, 3, 1, 0, 9, 5, 2, 4][: len(frame)])

    return pandas_frame if request.param == "pandas" else lambda **columns: pl.DataFrame(L8 | columns, strict=False)


@formulaic.transforms.stateful_transform
def above_median(values, _state=None):
    return values - _state.setdefault("median", np.median(values))


def design(formula, frame, **options):
    with quietly():
        return lhx.fit_frame(NORMAL, formula, frame, **options).data(frame)[0][0]


def line(fitted):
    return flat(fitted.result.params[:2])


READING_ALL_ROWS = ["I(x - x.mean())", "I(x / x.max())", "I(x > x.median())", "x.rank()", "x.cumsum()", "pd.cut(x, 2)"]
READING_ALL_ROWS += ["x.clip(upper=x.quantile(0.9))", "x.groupby(z).transform('mean')", "np.arange(len(x))"]
READING_ALL_ROWS += ["I(x.diff().fillna(0) + x - x.mean())", "I(pd.factorize(z)[0])", "zscore(x)", "I(x == x.max())"]
READING_ALL_ROWS += ["x.groupby(z).transform(center)", "pd.qcut(x, 2)", "x.ewm(span=3).mean()"]


@pytest.mark.parametrize("term", READING_ALL_ROWS)
def test_a_term_that_reads_other_rows_fits_and_predicts_no_new_ones(make, term):
    def zscore(values):
        return (values - np.mean(values)) / np.std(values)

    fitted = lhx.fit_frame(NORMAL, f"y ~ {term}", make())
    close(fitted.predict(make()).mean(), 10)
    for rows in (make()[6:], make()[:1]):
        with pytest.raises(ValueError, match=r"reads other rows.*center\(\)") as error:
            fitted.predict(rows)
        assert term[:4] in str(error.value)


@pytest.mark.parametrize(
    "term", ["center(x)", "scale(x, center=x.mean())", "poly(x, 1)", "I(x - 4.5)", "bs(x, degree=1)"]
)
def test_a_remembered_term_predicts_any_rows(make, term):
    close(lhx.fit_frame(NORMAL, f"y ~ {term}", make()).predict(make()[6:]), [15.119048, 17.166667])


def test_new_rows_can_show_that_a_term_reads_others(make):
    fitted = lhx.fit_frame(NORMAL, "y ~ x.fillna(x.mean())", make())
    close(fitted.predict(make()[6:]), [15.119048, 17.166667])
    with pytest.raises(ValueError, match="reads other rows"):
        fitted.predict(make(x=GAPPY))


def test_a_value_outside_every_bin_is_missing(make):
    frame, formula = make(age=list(range(10, 90, 10)), y=[1, 3, 5, 7, 6, 6, 20, 22]), "y ~ pd.cut(age, [0, 25, 65])"
    fitted = lhx.fit_frame(NORMAL, formula, frame, missing="drop")
    close([*line(fitted), fitted.n_dropped], [4, 2, 2])
    for call in (lambda: lhx.fit_frame(NORMAL, formula, frame), lambda: fitted.predict(frame)):
        with pytest.raises(ValueError, match=r"pd.cut\(age.*missing values in 2 of 8 rows, first at row 6"):
            call()


def test_terms_are_made_before_rows_are_dropped(make):
    frame = make(x=[1, 4, 2, 8, 5, 7, 3, 9], y=[NAN, 3, 9, NAN, 17, 11, 15, 8])
    close(line(lhx.fit_frame(NORMAL, "y ~ x.shift(fill_value=0)", frame, missing="drop")), [1.95, 1.4])
    close(design("y ~ lag(x)", make(x=GAPPY), missing="drop"), [1, 2, 8, 5, 7, 3])
    close(design("y ~ x.fillna(0)", make(x=GAPPY)), np.nan_to_num(GAPPY))


@pytest.mark.parametrize("term", ["lag(x)", "x.diff()", "x.rolling(2).mean()", "x.groupby(g).shift()", "I(lag(x) > 3)"])
def test_a_lag_predicts_the_rows_that_have_their_past(make, term):
    frame = make(x=[1, 4, 2, 8, 5, 7, 3, 9], g=["a"] * 8)
    fitted = lhx.fit_frame(NORMAL, f"y ~ {term}", frame, missing="drop")
    with pytest.warns(UserWarning, match="A lag has no value for 1 of the rows"):
        whole, last = fitted.predict(frame), fitted.predict(frame[5:])
    close([fitted.n_dropped, whole[1:].mean()], [1, 11])
    close(last, [NAN, *whole[6:]], equal_nan=True)


@pytest.mark.parametrize(
    "term", ["I(x > 3)", "np.where(x > 3, 1, 0)", "C(x > 3)", "I(g == 'a')", "g.isin(['a'])", "C(k.astype(str))"]
)
def test_a_comparison_does_not_hide_a_gap(make, term):
    frame = make(x=GAPPY, g=["a", None, *"ababbb"], k=[1, None, 2, 1, 2, 1, 2, 2])
    assert lhx.fit_frame(NORMAL, f"y ~ {term}", frame, missing="drop").n_dropped == 1
    with pytest.raises(ValueError, match="Column '[xgk]' has missing values in 1 of 8 rows, first at row 1"):
        lhx.fit_frame(NORMAL, f"y ~ {term}", frame)


@pytest.mark.parametrize("term", ["x.isna()", "np.where(x.isna(), 0, x)", "filled(x)", "g.fillna('none')"])
def test_a_term_may_deal_with_gaps(make, term):
    def filled(values):
        return np.nan_to_num(values)

    assert lhx.fit_frame(NORMAL, f"y ~ {term}", make(x=GAPPY, g=["a", None, *"ababbb"])).result.n_obs == 8


def test_an_undefined_term_is_an_error_and_not_a_gap(make):
    with pytest.raises(ValueError, match=r"log\(x - 2.5\)' has undefined values in 2 of 8"):
        lhx.fit_frame(NORMAL, "y ~ log(x - 2.5)", make(), missing="drop")
    with pytest.raises(ValueError, match="spline covers 1 to 8"):
        lhx.fit_frame(NORMAL, "y ~ bs(x, df=3)", make()).predict(make(x=list(range(2, 10))))


def test_knots_and_centres_know_the_weights(make):
    fitted = lhx.fit_frame(NORMAL, "y ~ bs(x, df=2, degree=1)", make(w=[5, 4, 1, 1, 1, 1, 1, 1]), weights="w")
    close(fitted.result.loglik, -12.469708)
    shares, whole = (design("y ~ bs(x, df=4) + scale(z)", make(), weights=[w] * 8) for w in (1 / 8, 1))
    close(shares, whole, 1e-12)


def test_a_users_stateful_transform_learns_once_with_the_weights(make):
    frame = make(w=[9, 1, 1, 1, 1, 1, 1, 1])
    close(design("y ~ above_median(x)", frame, weights="w"), np.arange(8))
    fitted = lhx.fit_frame(NORMAL, "y ~ above_median(x)", frame)
    close(fitted.predict(frame[6:]), [15.119048, 17.166667])


@pytest.mark.parametrize("x", [1000, NAN, float("inf")])
def test_a_row_of_weight_0_is_not_there(make, x):
    frame = make(x=[*map(float, L8["x"]), x], y=[*L8["y"], 0], z=[*L8["z"], 2], w=[1] * 8 + [0])
    for weights in ("w", [1] * 8 + [0]):
        close(lhx.fit_frame(NORMAL, "y ~ center(x)", frame, weights=weights).result.params.intercept, 10)
        for formula, by in (("y ~ bs(x, df=3) + C(z)", None), ("y ~ x", "z")):
            fitted, clean = lhx.fit_frame(NORMAL, formula, frame, by, weights=weights), make()
            close(fitted.result.loglik, lhx.fit_frame(NORMAL, formula, clean, by).result.loglik, 1e-9)
            assert fitted.n_dropped == 0 and fitted.data(frame)[1].sum() == 8


def test_a_centre_is_of_the_observed_values(make):
    frame = make(x=[10, NAN, NAN, NAN, 1, 1, NAN, NAN])[:6]
    close(lhx.fit_frame(lhx.Gaussian(missing=True), "~ center(x)", frame).result.params.mean, 0, 1e-12)


def test_long_identifiers_stay_apart(make):
    ids = [2**60 + offset for offset in (1, 1, 1, 1, 2, 2, 5000, 5000)]
    for formula in ("y ~ C(id)", "y ~ C(id % 10)"):
        close(lhx.fit_frame(NORMAL, formula, make(id=ids)).predict(make(id=ids)), [6, 6, 6, 6, 12, 12, 16, 16])
    gaps = pd.DataFrame(L8).assign(id=pd.array([None, *ids[1:]])), pl.DataFrame(L8 | {"id": [None, *ids[1:]]})
    assert [design("y ~ C(id)", frame, missing="drop").shape for frame in gaps] == [(7, 2)] * 2


def test_terms_get_the_columns_own_types(make):
    b, c = np.array(L8["z"], bool), np.arange(8) > 2
    days = [datetime.date(2020, month, 1) for month in range(1, 9)]
    frame = make(b=b, c=c, g=list("aAbBabab"), day=days)
    frame = frame.assign(day=pd.to_datetime(frame.day)) if isinstance(frame, pd.DataFrame) else frame
    made = design("y ~ I(b & c) + I(~b) + I(b + c) + I(g.str.lower() == 'b') + I(day.dt.month)", frame)
    close(made.T, [b & c, ~b, 1 * b + c, [0, 0, 1, 1, 0, 1, 0, 1], range(1, 9)])


def test_an_order_of_categories_holds_in_new_rows():
    order, grades = ["low", "middle", "high"], ["low", "high", "middle", "low", "high", "high", "low", "middle"]
    in_pandas = pd.DataFrame(L8).assign(grade=pd.Categorical(grades, order, ordered=True))
    in_polars = pl.DataFrame(L8).with_columns(grade=pl.Series(grades, dtype=pl.Enum(order)))
    for frame in (in_pandas, in_polars, pa.Table.from_pandas(in_pandas)):
        fitted = lhx.fit_frame(NORMAL, 'y ~ I(grade > "low")', frame)
        close(fitted.predict(pd.DataFrame({"grade": ["high", "low"]})), [10.6, 9])


def test_integers_do_not_overflow():
    frame = pd.DataFrame(L8).assign(small=np.arange(8, dtype="uint8") * 30, income=np.arange(1, 9) * 10**5)
    formula = "y ~ I(small * 3 - 1) + log(small + 100) + center(income**4) + I(x**-1)"
    close(design(formula, frame), design(formula, frame.astype(float)), 0, 1e-14)


def test_a_result_is_matched_to_its_rows_by_its_index(make):
    close(design("y ~ x.sort_values(ascending=False)", make()), L8["x"])


def test_text_with_fixed_categories_keeps_its_dummies(make):
    frame = make(g=list("abcabcab"))
    fitted = lhx.fit_frame(NORMAL, "y ~ 0 + pd.get_dummies(g)", frame)
    close(fitted.predict(frame[2:3]), 11)


def test_what_the_algebra_would_pass_over_is_reported(make):
    for formula in ("y ~ x + x**2", "y ~ x + x^2", "y ~ x*x", "y ~ (x)**2"):
        with pytest.warns(UserWarning, match=r"I\(x\*\*2\)"):
            lhx.fit_frame(NORMAL, formula, make())
    assert design("y ~ (x + z)**2 + I(x**2) + {x**3}", make()).shape == (8, 5)
    assert design("y ~ x %in% C(z)", make()).shape == (8, 3)
    with pytest.raises(ValueError, match=r"exclusive or.*I\(x\*\*2\)"):
        lhx.fit_frame(NORMAL, "y ~ I(x^2)", make())
    with pytest.raises(ValueError, match="no column 'Z'"):
        lhx.fit_frame(NORMAL, "y ~ . - Z", make())
    close(design("y ~ . - z + exp10(z)", make()).T, [L8["x"], 10.0 ** np.array(L8["z"])])


SPELLINGS = [("north", "North"), ("é", unicodedata.normalize("NFD", "é")), ("AB", "ＡＢ"), ("yes", "yes.")]
SPELLINGS += [
    ("east", dirty) for dirty in ("\x1b[32meast\x1b[0m", "<b>east</b>&nbsp;", "**east**", "east\tnote", "east\0")
]


@pytest.mark.parametrize(("one", "other"), SPELLINGS)
def test_two_spellings_of_a_level_get_one_warning(make, one, other):
    frame = make(g=[one, other] * 3 + ["A+", "A-"])
    with pytest.warns(UserWarning, match="probably one level") as caught:
        design("y ~ g + x:C(g)", frame)
    (warning,) = caught
    assert all(repr(text) in str(warning.message) or ascii(text) in str(warning.message) for text in (one, other))
    assert "A+" not in str(warning.message)
    with pytest.raises(ValueError, match="Did you mean") as error:
        lhx.fit_frame(NORMAL, "y ~ g", make(g=[one, "south"] * 4)).predict(make(g=[other] * 8))
    assert any(f"Did you mean {show(one)}?" in str(error.value) for show in (repr, ascii))


def test_a_response_with_listed_levels_predicts_them(make):
    frame = make(y=["yes", "yes", "no", "yes", "no", "yes", "no", "no"])
    fitted = lhx.fit_frame(lhx.Logistic(), 'C(y, levels=["yes", "no"]) ~ x', frame)
    assert fitted.classes.tolist() == ["yes", "no"] and fitted.predict(frame).tolist() == ["yes"] * 4 + ["no"] * 4


def test_a_pyarrow_table_gives_the_same_fit():
    columns = L8 | {"g": list("babababa")}
    fits = [lhx.fit_frame(NORMAL, "y ~ x + g + I(g == 'a'):z", kind(columns)) for kind in (pd.DataFrame, pa.table)]
    assert fits[0].summary() == fits[1].summary()
    X, y = {"x": L8["x"], "g": columns["g"]}, L8["y"]
    close(*(lhx.Regressor(NORMAL).fit(kind(X), y).predict(kind(X)) for kind in (pd.DataFrame, pa.table)), 0)


def test_an_offset_is_a_term(make):
    frame, poisson = (
        make(area=[1.0, 2, 1, 3, 2, 4, 5, 3], log_area=np.log([1, 2, 1, 3, 2, 4, 5, 3])),
        lhx.GLM("poisson"),
    )
    fitted = lhx.fit_frame(poisson, "y ~ . - log_area - z + offset(log(area))", frame)
    close(fitted.predict(frame[2:]), lhx.fit_frame(poisson, "y ~ x", frame, offset="log_area").predict(frame[2:]), 1e-9)
    with pytest.raises(ValueError, match="a term of its own"):
        lhx.fit_frame(poisson, "y ~ x:offset(area)", frame)


def test_the_design_maps_terms_to_columns_and_inputs_to_terms(make):
    (predictor,) = lhx.fit_frame(NORMAL, "y ~ poly(x, 2) + C(z) + log(x):C(z)", make())._design.predictors
    assert predictor.columns_of_terms["poly(x, 2)"] == ("poly(x, 2)[1]", "poly(x, 2)[2]")
    assert predictor.terms_of_inputs == {"x": ("poly(x, 2)", "log(x):C(z)"), "z": ("C(z)", "log(x):C(z)")}


def test_text_that_a_term_matches_must_be_known(make):
    fitted = lhx.fit_frame(NORMAL, "y ~ I(g == 'north')", make(g=["north", "south"] * 4))
    with pytest.raises(ValueError, match="Did you mean 'north'"):
        fitted.predict(make(g=["North", "south"] * 4))


def test_a_lag_across_groups_is_reported(make):
    frame = make(g=list("aaaabbbb"))
    with pytest.warns(UserWarning, match="reads rows of other groups"):
        lhx.fit_frame(NORMAL, "y ~ lag(x)", frame, by="g", missing="drop")
    assert lhx.fit_frame(NORMAL, "y ~ x.groupby(g).shift()", frame, by="g", missing="drop").n_dropped == 2


def test_an_offset_may_be_the_only_term(make):
    close(lhx.fit_frame(NORMAL, "y ~ 0 + offset(2 * x)", make()).result.params.dispersion, 12 / 8)


def test_numbers_made_text_are_categories_but_text_is_not_made_numbers(make):
    close(design("y ~ z.astype(str)", make()), L8["z"])
    frame = make(x=list(map(str, L8["x"])))
    close(design("y ~ x.astype(float)", frame), L8["x"])
    with pytest.raises(ValueError, match="'x' holds numbers stored as text"):
        lhx.fit_frame(NORMAL, "y ~ I(2 * x)", frame)
