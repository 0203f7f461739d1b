import copy
import pickle

import numpy as np
from helpers import KEY
from synthetic import compared, fallen_back

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean
from numpyro_mgp.fits.comparison import Fits


def test_a_comparison_prints_its_unit_weights_and_engine():
    fits = compared()
    for text in repr(fits), str(fits), fits._repr_html_():
        assert all(x in text for x in ("400 rows", "multinomial", "Parametric", "BayesBag"))
        assert "copied" not in text


def test_a_fallback_is_explained_with_the_users_names_escaped():
    fits = fallen_back("Site '<b>' is local.")
    fits["<i>"] = None
    assert all(x in repr(fits) for x in ("PosteriorPredictive", "MGP and bMGP: copied", "<b>"))
    html = fits._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html and "<i>" not in html


def test_fits_that_differ_are_each_described():
    y, method = np.arange(60.0), mgp.MGP(GaussianMean())
    designs = {"a": {"groups": y // 2, "strata": y // 20}, "b": {"block_size": 5}}
    fits = Fits({k: mgp.bag(method, 4, **x).run(KEY, y) for k, x in designs.items()})
    fits["b"].posterior.attrs["unit_note"] = "As given."
    assert "a: 30 groups, which hold 60 rows, within 3 strata" in repr(fits)
    assert "b: 60 rows, in blocks of 5 rows. As given." in repr(fits)


def test_it_stays_a_dict():
    fits = compared()
    assert isinstance(fits, dict) and list(fits) == ["Bayes", "BayesBag", "MGP", "bMGP"]
    for other in fits.copy(), copy.deepcopy(fits), pickle.loads(pickle.dumps(fits)):
        assert repr(other) == repr(fits)
        assert mgp.summary(other).equals(mgp.summary(fits))
    bagged = Fits({name: fits[name] for name in ("BayesBag", "bMGP")})
    assert set(mgp.oob_score(bagged).index) == set(bagged)
