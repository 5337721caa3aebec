"""Scores and predictions do not depend on how a job is launched."""

import os

import datasets
import numpy as np
import pytest
import torch

from tests.helpers import tiny
from tests.helpers.launch import SAMPLES, results, script, slow, spawn

pytestmark = pytest.mark.cpu
PREDICT = {
    "glue": f"--do_predict --test_file {SAMPLES}/reviews_dev.csv --max_predict_samples 3",
    "qa": f"--do_predict --test_file {SAMPLES}/questions_dev.json --max_predict_samples 3",
    "clm": "",
}


@pytest.mark.parametrize("task", ["glue", slow("qa"), "clm"])
def test_results_are_identical_on_one_to_four_ranks(flags, tmp_path, task):
    outputs = []
    for ranks in (1, 2, 3, 4):
        folder = tmp_path / str(ranks)
        script(
            task, f"{flags(task)} --do_eval --allow_random_head {PREDICT[task]} --output_dir {folder}", ranks
        ).ok()
        written = [*folder.glob("*predictions.json*"), *folder.glob("predict_results*.txt")]
        assert len(written) == {"glue": 3, "qa": 6, "clm": 1}[task]
        outputs.append((results(folder), {path.name: path.read_bytes() for path in written}))
    assert outputs[1:] == outputs[:1] * 3


@pytest.mark.parametrize("task", ["glue", slow("qa"), "clm"])
def test_metrics_agree_across_batch_sizes_workers_and_drop_last(flags, tmp_path, task):
    padding = "--streaming" if task == "clm" else "--pad_to_max_length"
    ways = [
        (1, "--per_device_eval_batch_size 1"),
        (2, "--per_device_eval_batch_size 7 --dataloader_num_workers 2 --dataloader_drop_last"),
        (1, f"--per_device_eval_batch_size 64 --eval_accumulation_steps 2 {padding}"),
    ]
    for number, (ranks, way) in enumerate(ways):
        script(
            task, f"{flags(task)} --do_eval --allow_random_head {way} --output_dir {tmp_path}/{number}", ranks
        ).ok()
        # Perplexity is in the thousands here, and float32 has seven digits.
        assert results(tmp_path / str(number)) == pytest.approx(results(tmp_path / "0"), abs=1e-5, rel=1e-6)


def test_a_reloaded_model_scores_the_same_to_the_last_digit(flags, tmp_path):
    script("glue", f"{flags('glue')} --do_train --do_eval --max_steps 6 --output_dir {tmp_path}/two", 2).ok()
    script("glue", f"{flags('glue', tmp_path / 'two')} --do_eval --output_dir {tmp_path}/one").ok()
    one, two = ((tmp_path / name / "eval_predictions.jsonl").read_text() for name in ("one", "two"))
    assert one == two


def predict_every_kind(folder):
    trainer = tiny.trainer(folder, per_device_eval_batch_size=2, include_for_metrics=["inputs"])
    trainer.compute_metrics = lambda result: {"first": result.inputs[:, 0]}
    outputs = {}
    for count in (1, 2, 7, 135):
        data = tiny.rows(count)
        table = datasets.Dataset.from_list(data)
        kinds = (
            data,
            table,
            table.to_iterable_dataset(),
            tiny.SizedStream(data),
            torch.utils.data.Subset(data, range(count)),
        )
        outputs[count] = [trainer.predict(kind) for kind in kinds]
    return outputs


def test_every_kind_of_data_set_comes_back_whole_and_in_order(tmp_path):
    model = tiny.bert().eval()
    for count, outputs in spawn(3, predict_every_kind, tmp_path).ok().values[2].items():
        data = tiny.rows(count)
        plain = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in data]).detach()
        labels = [row["labels"] for row in data]
        for output in outputs:
            np.testing.assert_allclose(output.predictions, plain, atol=1e-5)
            assert output.label_ids.tolist() == labels
            assert output.metrics["test_first"] == list(range(4, count + 4))
            loss = torch.nn.functional.cross_entropy(plain, torch.tensor(labels))
            assert output.metrics["test_loss"] == pytest.approx(loss.item(), abs=1e-5)


def use_different_streams(folder, change, train):
    data = tiny.rows(9)
    if os.environ["RANK"] == "1":
        data = data[::-1] if change == "order" else data[:-3]
    trainer = tiny.trainer(folder, trainer={"train_dataset": tiny.Stream(data)}, max_steps=3)
    return trainer.train() if train else trainer.evaluate(tiny.Stream(data))


@pytest.mark.parametrize(("change", "train"), [("order", False), ("length", False), ("order", True)])
def test_ranks_that_read_different_streams_are_told_so(tmp_path, change, train):
    job = spawn(2, use_different_streams, tmp_path, change, train)
    assert job.codes == [1, 1]
    assert all("Rank 1 read different" in log for log in job.logs)


def count_collectives(folder):
    trainer = tiny.trainer(
        folder, trainer={"compute_metrics": tiny.accuracy, "train_dataset": tiny.rows(8)}, max_steps=1
    )
    trainer.train()
    counts = []
    for size in (10, 100):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.evaluate(tiny.rows(size))
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    return counts


def test_evaluation_makes_a_fixed_number_of_collective_calls(tmp_path):
    few_rows, many_rows = spawn(2, count_collectives, tmp_path).ok().values[0]
    assert few_rows == many_rows > 0
