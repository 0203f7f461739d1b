import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import (
    KEY,
    Z,
    assert_moments,
    batches,
    draws,
    least_squares,
    regression,
    regression_data,
)
from synthetic import fit_of

import numpyro_mgp as mgp

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def trial():
    example = runpy.run_path(str(ROOT / "examples" / "actg175.py"))
    return example, example["analyse"](KEY)


# Arms 2 and 3 in Wang, Fong and Frazier (2026), to three decimals: centres, then SDs.
STUDENT = [0.216, 0.246], np.array([0.043, 0.042])
PAPER = {"GPE": ([0.252, 0.294], np.array([0.048, 0.047])), "TPE": STUDENT, "BTPE": STUDENT}


@pytest.mark.slow
@pytest.mark.parametrize("engine", PAPER)
def test_actg175_matches_the_paper(trial, engine):
    _, fits = trial
    centre, sd = PAPER[engine]
    plain, bagged = (batches(fits[k], "beta")[..., 1:] for k in (engine, f"bagged {engine}"))
    assert_moments(plain, centre, sd**2, slack=0.025)
    assert_moments(bagged, centre, slack=0.025)
    # The area of a Gaussian region goes as this root, whose ratio is good to about 6%.
    areas = [np.sqrt(np.linalg.det(np.cov(x.reshape(-1, 2).T))) for x in (plain, bagged)]
    assert 1.5 < areas[1] / areas[0] < 2.5
    np.testing.assert_allclose(
        draws(fits[engine], "effect"), 144.6 * draws(fits[engine], "beta"), 1e-3
    )


@pytest.mark.slow
def test_actg175_bagging_adds_the_sandwich_variance(trial):
    example, fits = trial
    X, arm, y, _ = example["load"]()
    design = np.column_stack([np.ones(len(y)), X, np.eye(4)[arm, 1:]])
    beta, classical, robust = least_squares(design, y.to_numpy())
    assert_moments(batches(fits["bagged GPE"], "beta"), beta[-3:], np.diag(classical + robust)[-3:])
    assert len(example["table"](fits)) == 36
    assert len(example["figure"](fits).axes) == 3
    plt.close("all")


@pytest.mark.slow
def test_actg175_needed_no_bagging_for_arms_2_and_3(trial):
    table = trial[0]["calibration"](KEY)
    assert list(table["verdict"][1:]) == ["safe", "safe", "too narrow"]
    np.testing.assert_allclose(table["sampling_sd"][1:3], [0.0429, 0.0435], Z / 5000**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", PAPER)
def test_actg175_in_raw_units(trial, engine):
    example, fits = trial
    X, arm, y, _ = example["load"]()
    means, sds = [35.2, 75.1, 95.4, 350.5, 986.6], [8.7, 13.3, 5.9, 118.6, 480.2]
    X[example["MEASURED"]] = X[example["MEASURED"]] * sds + means
    raw = mgp.bag(mgp.MGP(example["ENGINES"][engine])).run(KEY, X, arm, y=y)
    # One key gives both runs the same bags, so only the noise within bags differs.
    difference = batches(raw, "beta") - batches(fits[f"bagged {engine}"], "beta")
    assert_moments(difference, 0, slack=1e-3)
    assert_moments(batches(raw, "beta"), variance=draws(fits[f"bagged {engine}"], "beta").var(0))


@pytest.mark.slow
def test_actg175_effects_match_least_squares_and_lifelines(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples" / "actg175_effects.py"))
    cd4, fit = example["cd4_fits"](KEY), example["survival_fit"](KEY)
    # Estimators that adjust in different ways differ by a fraction of their standard error.
    table = example["cd4_table"](cd4)
    gaps = table.xs("mean", axis=1, level=1).sub(table["Least squares", "mean"], axis=0).abs()
    assert (gaps["Corrected"] < table["Corrected", "sd"] / 5).all()
    assert (gaps["Student-t model"] > table["Corrected", "sd"] / 2).all()
    table = example["survival_table"](fit)
    np.testing.assert_array_less(abs(table["mean"] - table["lifelines"]), table["sd"] / 2)
    band = mgp.bands(fit, "gain")
    control, treated = (example["kaplan_meier"](arm).predict(band["x"].values) for arm in (0, 1))
    assert band.assign(km=(treated - control).values).eval("lower <= km <= upper").all()
    assert len(example["figure"](cd4, fit).axes) == 4
    plt.close("all")


@pytest.mark.slow
def test_clustered_example_adds_the_variance_between_schools():
    example = runpy.run_path(str(ROOT / "examples" / "clustered.py"))
    school, tutored, score = data = example["simulate"](np.random.default_rng(0))
    fits = example["analyse"](KEY, *data)
    design = np.column_stack([tutored, np.eye(30)[school]])
    _, classical, robust = least_squares(design, score, school)
    assert robust[0, 0] > 3 * classical[0, 0]
    # Fixed school levels stand in for random ones, which are shrunk by about a tenth.
    assert_moments(
        batches(fits["BayesBag"], "effect"), variance=(classical + robust)[0, 0], slack=0.1
    )


@pytest.mark.slow
def test_the_conformal_example_restores_coverage_under_shift():
    example = runpy.run_path(str(ROOT / "examples" / "conformal.py"))
    shares = example["analyse"](KEY, np.random.default_rng(0))[1].iloc[:, 0]
    # The weights leave the 1000 calibration rows worth about half as many.
    error = Z * np.sqrt(0.09 * (1 / 500 + 1 / 2000))
    assert shares["target", "Bayes"] < 0.9 - error
    assert shares["target", "split, for the target"] == pytest.approx(0.9, abs=error)


@pytest.mark.slow
def test_the_gaze_model_covers_new_participants_at_its_true_parameters():
    example, count = runpy.run_path(str(ROOT / "examples" / "gaze.py")), 300
    fit = fit_of({name: [x] * 400 for name, x in example["TRUTH"].items()}, x=0, y=0)
    data = example["simulate"](np.random.default_rng(0), count)
    new = mgp.NewGroups(example["model"], fit, "participant")
    prediction = new.predict(KEY, example["until"](data, 1 / 3), count)
    summary = mgp.evaluate_bands(prediction, {k: rows[2] for k, rows in data.items()}).summary
    np.testing.assert_array_less(abs(summary["coverage"] - 0.9), Z * np.sqrt(0.09 / count))


PAGES = ["README.md", *(f"docs/{p.name}" for p in sorted((ROOT / "docs").glob("*.md")))]
SLOW = {f"docs/{x}.md": pytest.mark.slow for x in ("index", "effects", "scaling", "new-groups")}


@pytest.mark.parametrize("page", [pytest.param(x, marks=SLOW.get(x, ())) for x in PAGES])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    text = (ROOT / page).read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert ((ROOT / page).parent / link).exists()
    monkeypatch.chdir(tmp_path)
    # The README's first block assumes a model and its data.
    X, y = regression_data()
    namespace = {"model": regression, "X": X, "y": y} if page == "README.md" else {}
    namespace["__name__"] = "__main__"
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    plt.close("all")
