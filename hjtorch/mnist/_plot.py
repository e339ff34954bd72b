"""The learning curves of a report."""

from typing import Any

from matplotlib.figure import Figure


def learning_curves(report: dict[str, Any]) -> Figure:
    """The training loss, or for least squares the gradient's norm, beside the error on unseen examples."""
    history, settings = report["history"], report["settings"]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(
        f"{settings['model']}, {settings['optimizer']}: {report['test_accuracy']:.2%} test accuracy"
    )
    left, right = figure.subplots(1, 2, sharex=True)
    seconds = [point["seconds"] for point in history]
    if "gradient_norms" in report:
        left.plot(seconds, report["gradient_norms"], "o-")
        left.set(ylabel="norm of the gradient", yscale="log")
    else:
        left.plot(seconds, [point["loss"] for point in history])
        left.set(ylabel="training loss")
    split = "validation" if "validation_accuracy" in report else "test"
    scored = [point for point in history if f"{split}_accuracy" in point]
    right.plot([p["seconds"] for p in scored], [100 * (1 - p[f"{split}_accuracy"]) for p in scored], "o-")
    right.set(ylabel=f"{split} error (%)", ylim=(0, None))
    for axes in (left, right):
        axes.set(xlabel="seconds of training", xlim=(0, None))
        axes.grid(alpha=0.3)
    return figure
