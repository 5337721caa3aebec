"""A metric of your own, as an `evaluate` module. Use it with `--metric examples/error_rate.py`."""

import datasets
import evaluate


class ErrorRate(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        # `evaluate` casts to these types without a word, so a metric of scores needs float64 here.
        class_id = datasets.Value("int64")
        return evaluate.MetricInfo(
            description="The share of rows whose predicted class is wrong.",
            citation="",
            features=datasets.Features(predictions=class_id, references=class_id),
        )

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        wrong = sum(guess != label for guess, label in zip(predictions, references, strict=True))
        return {"error_rate": wrong / len(references)}
