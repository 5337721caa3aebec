"""--metric: further scores from `evaluate` modules."""

from collections.abc import Sequence
from typing import Any

from .errors import UserError
from .flags import MetricArguments, ModelArguments


class ExtraMetrics:
    """Make it inside `rank_zero_first()`, because loading a module writes to a cache."""

    def __init__(self, metric_args: MetricArguments, model_args: ModelArguments) -> None:
        self.modules = []
        for name in metric_args.metric or ():
            import evaluate  # it takes a second, and most runs do without it

            try:
                # In memory, ranks and jobs have no cache file to race for.
                self.modules.append(evaluate.load(name, keep_in_memory=True, cache_dir=model_args.cache_dir))
            except (OSError, ImportError) as error:
                raise UserError(f"--metric: cannot load {name}: {error}") from None

    def add_to(self, scores: dict, predictions: Sequence, references: Sequence) -> dict[str, float]:
        """A score whose name is taken gets its module's name in front."""
        scores = dict(scores)
        for module in self.modules:
            _refuse_truncation(module, references)
            for key, value in module.compute(predictions=predictions, references=references).items():
                scores[f"{module.name}_{key}" if key in scores else key] = value
        return scores


def _refuse_truncation(module: Any, references: Sequence) -> None:
    options = module.features if isinstance(module.features, list) else [module.features]
    takes_integers = all("int" in str(getattr(option["references"], "dtype", "")) for option in options)
    if takes_integers and isinstance(references[0], float):
        raise UserError(f"--metric: {module.name} takes whole numbers, and would cut these scores short.")
