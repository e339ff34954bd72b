"""Convex regression on two data sets that ship with scikit-learn, with held-out errors beside other methods.

The area of cell nuclei (Wolberg, Street and Mangasarian, 1995) is a convex function of their other
measurements. The progression of diabetes (Efron, Hastie, Johnstone and Tibshirani, 2004) is nearly linear
under heavy noise, so there the task is not to overfit.
"""

from importlib.util import find_spec

import numpy as np
from _common import options, save
from matplotlib.figure import Figure
from sklearn import datasets, ensemble, linear_model, model_selection

import hjtorch

args = options(__doc__)


def ours(eps):
    return lambda x, y, new: hjtorch.fit(x, y, "auto", eps=eps, progress=False).predict(new)


def scikit(model):
    return lambda x, y, new: model.fit(x, y).predict(new)


def gpfit(x, y, new):
    from gpfit.fit import fit

    mean, scale = x.mean(0), x.std(0)
    found = fit(((x - mean) / scale).T, y / y.std(), 4, "ma", seed=0)
    return y.std() * found.evaluate((new - mean) / scale, found.params)[0]


methods = {
    "hjtorch, max-plus": ours(None),
    "hjtorch, log-sum-exp": ours("learn"),
    "linear": scikit(linear_model.LinearRegression()),
    "gradient boosting": scikit(ensemble.GradientBoostingRegressor(random_state=0)),
}
if find_spec("gpfit") and not args.quick:
    methods["gpfit, 4 planes"] = gpfit

nuclei = datasets.load_breast_cancer().data[:, :10]
tasks = {"Area of cell nuclei": (np.delete(nuclei, 3, axis=1), nuclei[:, 3])}
if not args.quick:
    tasks["Progression of diabetes"] = datasets.load_diabetes(return_X_y=True)

figure = Figure(figsize=(11, 3), layout="constrained")
for axes, (title, (x, y)) in zip(figure.subplots(1, 2), tasks.items(), strict=False):
    folds = list(model_selection.KFold(5, shuffle=True, random_state=0).split(x))[: 1 if args.quick else 5]
    errors = {}
    for name, method in methods.items():
        misses = np.concatenate([method(x[train], y[train], x[test]) - y[test] for train, test in folds])
        errors[name] = np.sqrt(np.mean(misses**2))
        print(f"{title}: {name:<21} {errors[name]:.1f}")
    bars = axes.barh(list(errors), errors.values(), color=["C3" if "hjtorch" in n else "0.7" for n in errors])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(title=title, xlabel="held-out RMS error", xmargin=0.12)
    axes.invert_yaxis()
save(figure, args)
