"""A copy that shuffles, filters or relabels its tables gets each row's own results, or a refusal."""

import csv

import pytest

from tests.helpers.launch import SAMPLES, edited, lines, results, script, weight_gap

pytestmark = pytest.mark.cpu
# The line of `main` before which each can be changed.
PLACES = {
    "tables": "        labels.configure(config)",
    "features": "        utils_glue.add_weights(",
    "windows": "        extra_metrics = ExtraMetrics",
}


def copy_that_changes(folder, name, call):
    change = f"        {name} = {{split: part{call} for split, part in {name}.items()}}\n"
    task = "qa" if name == "windows" else "glue"
    return edited(task, folder / "mine.py", PLACES[name], change + PLACES[name])


@pytest.fixture(scope="module")
def scoring(flags, models):
    test = SAMPLES / "reviews_dev.csv"
    return f"{flags('glue', models / 'sentiment')} --test_file {test} --do_eval --do_predict"


@pytest.fixture(scope="module")
def unedited(scoring, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unedited")
    script("glue", f"{scoring} --output_dir {folder}").ok()
    return {row["id"]: row for row in lines(folder / "predict_predictions.jsonl")}


@pytest.mark.parametrize("name", ["tables", "features"])
def test_each_prediction_stays_with_its_row(scoring, unedited, tmp_path, name):
    mine = copy_that_changes(tmp_path, name, ".shuffle(seed=1).select(range(30))")
    script(mine, f"{scoring} --output_dir {tmp_path}/out", 2).ok()
    for phase in ("eval", "predict"):
        rows = lines(tmp_path / f"out/{phase}_predictions.jsonl")
        assert len({row["id"] for row in rows}) == 30
        for row in rows:
            expected = unedited[row["id"]]
            assert row == expected | {"probabilities": pytest.approx(expected["probabilities"], abs=1e-5)}
    table = [line.split("\t") for line in (tmp_path / "out/predict_results.txt").read_text().splitlines()[1:]]
    assert table == [[row["id"], row["prediction"]] for row in rows]


@pytest.mark.parametrize(
    ("name", "row"), [("tables", "{'label': 'positive'}"), ("features", "{'labels': 1}")]
)
def test_the_file_has_the_labels_that_were_scored(scoring, tmp_path, name, row):
    mine = copy_that_changes(tmp_path, name, f".map(lambda _: {row})")
    script(mine, f"{scoring} --output_dir {tmp_path}/out").ok()
    assert {row["label"] for row in lines(tmp_path / "out/eval_predictions.jsonl")} == {"POSITIVE"}


@pytest.mark.parametrize("name", ["tables", "features"])
def test_each_weight_stays_with_its_row(flags, tmp_path, name):
    with (SAMPLES / "reviews_train.csv").open() as source, (tmp_path / "train.csv").open("w") as target:
        rows = [[row["text"], row["label"], number % 5] for number, row in enumerate(csv.DictReader(source))]
        csv.writer(target).writerows([["text", "label", "weight"], *rows])
    one_step = "--per_device_train_batch_size 128 --max_steps 1 --optim sgd --learning_rate 1"
    command = f"{flags('glue')} --do_train --train_file {tmp_path}/train.csv --weight_column_name weight"
    for folder, program in ("plain", "glue"), ("mine", copy_that_changes(tmp_path, name, ".shuffle(seed=1)")):
        script(program, f"{command} {one_step} --output_dir {tmp_path}/{folder}").ok()
    assert weight_gap(tmp_path / "plain", tmp_path / "mine") < 1e-6


def test_features_of_another_split_are_refused(scoring, tmp_path):
    line = PLACES["features"]
    mine = edited(
        "glue", tmp_path / "mine.py", line, f"        features['test'] = features['validation']\n{line}"
    )
    script(mine, f"{scoring} --output_dir {tmp_path}/out", 2).refused("test features cannot be traced")


def test_a_table_that_changes_after_its_features_are_made_is_refused(scoring, tmp_path):
    line = PLACES["features"]
    change = "        tables['validation'] = tables['validation'].shuffle(seed=1)\n"
    mine = edited("glue", tmp_path / "mine.py", line, change + line)
    script(mine, f"{scoring} --output_dir {tmp_path}/out").refused("change no table after make_features")


def test_the_row_numbers_do_not_reach_a_collator_that_takes_all_columns(scoring, tmp_path):
    call = "model(**self.model_inputs(inputs))"
    mine = edited("glue", tmp_path / "mine.py", call, f"{call}\n        print('columns:', *inputs)")
    log = script(mine, f"{scoring} --remove_unused_columns false --output_dir {tmp_path}/out").ok().log
    assert "columns: input_ids" in log and "note:" not in log
    assert results(tmp_path / "out")["eval_samples"] == 45


@pytest.mark.parametrize(
    ("call", "extra", "is_early"),
    [
        (".shuffle(seed=1)", "", True),
        (".select(range(len(part) - 1))", "", True),
        (".filter(lambda window: len(window['input_ids']) < 48)", "", True),
        (".shuffle(seed=1)", "--max_seq_length 384", False),  # each question has one window
    ],
)
def test_rearranged_windows_are_not_scored(flags, tmp_path, call, extra, is_early):
    mine = copy_that_changes(tmp_path, "windows", call)
    command = f"{flags('qa')} --do_train --max_steps 1 --do_eval {extra} --output_dir {tmp_path}/out"
    script(mine, command).refused("select the questions")
    assert (tmp_path / "out/model.safetensors").exists() != is_early
    assert not (tmp_path / "out/eval_results.json").exists()
