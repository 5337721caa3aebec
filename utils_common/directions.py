"""Whether a metric is better when it is lower, by the words of its name."""

LOWER_IS_BETTER = {"loss", "perplexity", "bits", "mse", "rmse", "mae", "wer", "cer", "error"}


def lower_is_better(metric: str) -> bool:
    return not LOWER_IS_BETTER.isdisjoint(metric.lower().split("_"))
