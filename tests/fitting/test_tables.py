import pickle
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch

from hjtorch import fit

pd = pytest.importorskip("pandas")


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(0, 4, 200),
            "rooms": rng.integers(1, 7, 200),
            "garden": rng.random(200) < 0.5,
            "region": pd.Categorical(
                rng.choice(["north", "east", "west"], 200), ["west", "south", "north", "east"]
            ),
        },
        index=rng.permutation(1000)[:200],
    )
    offsets = frame.region.astype(str).map({"west": 0, "north": -1, "east": 2})
    return frame, np.maximum(frame.area, 0.5 * frame.rooms) + 0.3 * frame.garden + offsets


def test_every_kind_of_column_gives_the_same_fit(table):
    x, values = table
    objects = x.assign(area=x.area.map(Decimal), garden=x.garden.astype(object), rooms=x.rooms.astype("u1"))
    for frame in x, x.convert_dtypes(), objects, x.astype({"rooms": pd.SparseDtype(int)}):
        result = fit(frame, values.convert_dtypes(), 2)
        assert result.columns == ("area", "rooms", "garden", "region=north", "region=east")
        expected = [[0, 0.5, 0.3, -1, 2], [1, 0, 0.3, -1, 2]]
        p = result.layer.p.detach()
        np.testing.assert_allclose(p[p[:, 0].argsort()], expected, atol=1e-8)


def test_prediction_goes_by_name(table):
    x, values = table
    result = pickle.loads(pickle.dumps(fit(x, values, 2)))
    new = x[x.region != "west"].iloc[::-1, ::-1].assign(owner="anyone")
    for region in new.region, new.region.astype(str), new.region.astype(str).astype("category"):
        pd.testing.assert_series_equal(result.predict(new.assign(region=region)), values[new.index])
    assert result.layer.momentum(result.points(new)).shape == (len(new), 5)
    assert result.predict(x[:0]).empty
    pd.testing.assert_series_equal(result.predict(pd.concat([new, new.owner], axis=1)), values[new.index])
    assert fit(x[["area"]], x.area, 1).predict(x.iloc[7]).tolist() == pytest.approx([x.area.iloc[7]])
    pd.testing.assert_series_equal(result.predict(x.iloc[7]), values.iloc[[7]])

    gaps = x.convert_dtypes()
    gaps.iloc[3, 1], gaps.iloc[5, 3] = pd.NA, np.nan
    assert np.flatnonzero(result.predict(gaps).isna()).tolist() == [3, 5]
    with pytest.raises(ValueError, match=r"lacks \['rooms'\]"):
        result.predict(x.drop(columns="rooms"))
    with pytest.raises(ValueError, match="column 'region' of x must hold only categories.*'south'"):
        result.predict(x.assign(region="south"))


def test_series_times_and_gradients():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=["a", "b", "s", "t"])
    result = fit(frame.a, frame.a.abs() - frame.t, 2, t=frame[["t"]], weights=frame.b.abs())
    np.testing.assert_allclose(result.predict(frame.b, frame[["t"]]), frame.b.abs() - frame.t, atol=1e-8)
    np.testing.assert_allclose(result.predict([-2, 3], t=[[1], [2]]), [1, 1])

    values = frame.a.abs() + 2 * frame.b + frame.s - frame.t
    gradients = pd.DataFrame({"b": 2.0, "a": np.sign(frame.a)})
    result = fit(frame[["a", "b"]], values, 2, t=frame[["s", "t"]], gradients=gradients)
    np.testing.assert_allclose(result.predict(frame, frame), values, atol=1e-8)


def test_float32_columns_give_a_float32_layer(table):
    x, values = table
    x = x.astype({"area": "float32", "rooms": "Float32"})
    assert fit(x, values, 2).layer.p.dtype == torch.float32


def test_bounds_by_name_and_never_on_categories(table):
    x, values = table
    assert fit(x, values, 2, slopes=(0, None)).max_error < 1e-8
    for upper in {"area": 0.8}, pd.Series({"garden": 9, "area": 0.8}), [0.8, None, np.inf, None]:
        assert 0.8 - 1e-12 < fit(x, values, 2, slopes=(None, upper)).layer.p[:, 0].max() <= 0.8
    for lower, message in ({"region": 0}, "categorical column"), ({"aera": 0}, "aera"), ([0, 0], "4 columns"):
        with pytest.raises(ValueError, match=message):
            fit(x, values, 2, slopes=(lower, None))


def test_the_mask_of_outliers_selects_rows(table):
    x, values = table
    values = values.copy()
    values.iloc[[4, 90]] = -999
    assert x[fit(x, values, 2, robust=True).outliers.numpy()].index.equals(x.index[[4, 90]])


@pytest.mark.parametrize("name", ["values", "t", "weights"])
def test_indexes_that_differ_are_refused_with_both_remedies(table, name):
    x, values = table
    other = values.abs()
    for wrong in other.sort_index(), other.reset_index(drop=True):
        with pytest.raises(ValueError, match=rf"{name}\.loc\[x\.index\].*{name}\.to_numpy\(\)"):
            fit(**{"x": x, "values": values, "neurons": 2} | {name: wrong})
    gap = pd.array([None, *range(199)], "Int64")
    with pytest.raises(ValueError, match="row 0 has the label 198 where x has <NA>"):
        fit(
            **{"x": x.set_axis(gap), "values": values.values, "neurons": 2}
            | {name: other.set_axis(gap[::-1])}
        )
    repeated = x.index % 7
    assert fit(x.set_axis(repeated), values.set_axis(repeated.astype(float)), 2).max_error < 1e-8


@pytest.mark.parametrize("column", ["area", "rooms", "garden", "region"])
def test_a_missing_value_is_named(table, column):
    x, values = table[0].convert_dtypes(), table[1]
    x.loc[x.index[9], column] = None
    with pytest.raises(ValueError, match=rf"column '{column}' of x.*1 in all.*label {x.index[9]}\..*dropna"):
        fit(x, values, 2)


def test_columns_that_are_not_numbers_are_named(table):
    x, values = table
    with pytest.raises(TypeError, match=r"column 'region' of x.*to_numeric.*\"category\""):
        fit(x.astype({"region": str}), values, 2)
    with pytest.raises(TypeError, match="^t must hold real numbers.*total_seconds"):
        fit(x, values, 2, t=pd.Series(pd.date_range("2020", periods=200), x.index))
    with pytest.raises(TypeError, match="^values must hold real numbers"):
        fit(x, x.region, 2)
    with pytest.raises(ValueError, match="repeats 'area'"):
        fit(x[["area", "area"]], values, 2)
    with pytest.raises(ValueError, match="at most 1000 categories"):
        fit(pd.Series(range(2000), dtype="category"), np.zeros(2000), 1)


def test_pandas_is_not_imported_for_other_samples():
    script = """import sys, hjtorch
hjtorch.fit([0, 1, 2, 3], [1, 0, 1, 2], 1, slopes=(0, None)).predict([1.5])
assert "pandas" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
