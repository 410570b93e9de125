import numpy as np
import pytest
import statsmodels.api as sm

import likelihax as lhx
from tests.cases import D8, close


def test_the_frame_is_statsmodels_table():
    frame = lhx.fit(lhx.Logistic(), None, D8, names={"coef": ["x"]}).check().to_frame(level=0.9)
    peer = sm.Logit(D8[1], np.column_stack([D8[0], np.ones(8)])).fit(disp=False)
    assert list(frame) == ["name", "estimate", "stderr", "z", "pvalue", "low", "high", "flagged", "df"]
    assert frame.name.tolist() == ["coef[x]", "intercept"]
    expected = np.column_stack([peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int(0.1)])
    close(frame.iloc[:, 1:7].to_numpy(), expected)


def test_names_stay_text():
    result = lhx.fit(lhx.Logistic(), None, D8, names={"coef": ["<script>$x_1$\n年"]})
    html = result._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "$x_1$" not in html
    assert "coef[<script>$x_1$\\n年]" in result.summary()


def test_without_errors_the_verdict_remains():
    result = lhx.fit(lhx.Logistic(), None, D8, stderr=False)
    assert result.converged and result.cov is None and np.isnan(result.stderr.coef).all()
    with pytest.raises(TypeError, match="single fit"):
        result[0]
