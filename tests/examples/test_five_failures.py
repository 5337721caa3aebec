"""The five ways in which the stock scripts fail on several processes."""

from functools import partial

import pytest
import torch

from tests.helpers import tiny
from tests.helpers.launch import history, read, results, script, spawn
from tests.helpers.watch import count_tokenising
from tools.events import read_events


def test_f1_every_rank_has_the_metric_for_the_best_model(flags, tmp_path):
    script(
        "qa",
        f"{flags('qa')} --do_train --do_eval --max_steps 20 --eval_steps 2 --save_steps 2 "
        "--save_total_limit 2 "
        "--load_best_model_at_end True --metric_for_best_model eval_f1 --max_eval_samples 20 "
        f"--eval_strategy steps --save_strategy steps --learning_rate 0.02 --output_dir {tmp_path}",
        ranks=2,
    ).ok()
    curve = history(tmp_path, "eval_f1")
    assert list(curve) == list(range(2, 21, 2))
    assert (
        results(tmp_path)["eval_f1"]
        == read(tmp_path / "trainer_state.json")["best_metric"]
        == max(curve.values())
    )
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2


def evaluate_a_stream(folder, kind, workers):
    data, seen = tiny.rows(23, language_model=True), []

    def compute_metrics(result):
        seen.append((result.label_ids[:, 0] - 4).tolist())
        return {}

    parts = {"train_dataset": data, "eval_dataset": kind(data), "compute_metrics": compute_metrics}
    settings = {"per_device_eval_batch_size": 4, "dataloader_num_workers": workers}
    trainer = tiny.trainer(
        folder, tiny.gpt2(), trainer=parts, max_steps=1, eval_strategy="steps", eval_steps=1, **settings
    )
    trainer.train()
    metrics, model = trainer.evaluate(), trainer.model.cpu()
    losses = [
        model(torch.tensor([row["labels"]]), labels=torch.tensor([row["labels"]])).loss.item() for row in data
    ]
    counts = [len(row["labels"]) - 1 for row in data]
    return seen, metrics, sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(("kind", "ranks", "workers"), [(tiny.SizedStream, 2, 2), (tiny.Stream, 3, 0)])
def test_f2_a_stream_is_scored_once_also_during_training(tmp_path, kind, ranks, workers):
    for seen, metrics, plain_loss in spawn(ranks, evaluate_a_stream, tmp_path, kind, workers).ok().values:
        assert seen == [list(range(23))] * 2
        assert metrics["eval_samples"] == 23
        assert metrics["eval_loss"] == pytest.approx(plain_loss, abs=1e-5)


@pytest.mark.cpu
def test_f3_max_eval_samples_keeps_every_window_of_its_questions(flags, tmp_path):
    base = f"{flags('qa')} --do_eval --allow_random_head --per_device_eval_batch_size 1"
    script("qa", f"{base} --output_dir {tmp_path}/all").ok()
    job = script("qa", f"{base} --max_eval_samples 23 --output_dir {tmp_path}/cut", ranks=2).ok()
    assert "23 questions, in 23 windows" not in job.log
    everything, cut = (read(tmp_path / name / "eval_nbest_predictions.json") for name in ("all", "cut"))
    assert cut == dict(list(everything.items())[:23])
    assert results(tmp_path / "cut")["eval_samples"] == 23


@pytest.mark.cpu
def test_f4_four_ranks_train_then_evaluate_and_one_preprocesses(flags, tmp_path):
    diary = tmp_path / "diary"
    options = {"ranks": 4, "before": partial(count_tokenising, diary)}
    rest = f"--do_eval --overwrite_cache --output_dir {tmp_path}/out"
    script("glue", f"{flags('glue')} --do_train --max_steps 2 {rest}", **options).ok()
    trained = results(tmp_path / "out", "eval")
    script("glue", f"{flags('glue', tmp_path / 'out')} {rest}", **options).ok()
    assert results(tmp_path / "out", "eval") == trained
    assert diary.read_text().split() == ["0"] * 3  # two splits, then one


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


def evaluate_wrapped(folder, wrapping):
    import evaluate

    from examples.error_rate import ErrorRate

    combined = evaluate.combine([ErrorRate()])

    def compute_metrics(result):
        return combined.compute(result.predictions.argmax(-1), result.label_ids) | tiny.accuracy(result)

    model = Wrapper(tiny.bert()) if "wrapped" in wrapping else tiny.bert()
    model = torch.compile(model, backend="eager") if "compiled" in wrapping else model
    trainer = tiny.trainer(
        folder, model, trainer={"eval_dataset": tiny.rows(11), "compute_metrics": compute_metrics}
    )
    return [trainer.evaluate() for _ in range(3)][-1]


@pytest.mark.parametrize("wrapping", ["compiled", "wrapped"])
def test_f5_a_wrapped_models_metrics_reach_tensorboard(tmp_path, wrapping):
    first, second = spawn(2, evaluate_wrapped, tmp_path, wrapping).ok().values
    model = tiny.bert().eval()
    right = [
        model(torch.tensor([row["input_ids"]])).logits.argmax().item() == row["labels"]
        for row in tiny.rows(11)
    ]
    assert first["eval_accuracy"] == second["eval_accuracy"] == sum(right) / 11
    events = read_events(tmp_path)
    assert events["eval/error_rate"] == [(0, pytest.approx(1 - sum(right) / 11))]
    assert "eval/loss" in events
    assert len(list(tmp_path.rglob("events.out.*"))) == 1
