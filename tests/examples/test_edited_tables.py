"""A copy that shuffles, filters or relabels its tables gets each row's own results, or a refusal."""

import csv
import math

import pytest
from transformers import AutoTokenizer

from tests.helpers import chats
from tests.helpers.launch import (
    SAMPLES,
    edited,
    lines,
    read,
    results,
    script,
    slow,
    weight_gap,
    without_timings,
)

pytestmark = pytest.mark.cpu
# The line of a script before which each can be changed.
PLACES = {
    "task.tables": "        features = task.make_features(",
    "features": "        model = task.load_model(",
    "batch": '    texts = [batch["text"]] if',
}
MODEL_COLUMNS = ["input_ids", "attention_mask", "labels"]


def copy_that_changes(folder, name, call, task="glue"):
    change = f"        {name} = {{split: part{call} for split, part in {name}.items()}}\n"
    if name == "batch":  # in `tokenize`, where `call` slices each column
        change = change[4:]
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


@pytest.mark.parametrize(
    ("name", "call"),
    [
        slow("task.tables", ".shuffle(seed=1).select(range(30)).with_format('torch')"),
        ("features", f".shuffle(seed=1).select(range(30)).with_format('torch', {MODEL_COLUMNS})"),
        ("batch", "[::-1][:30]"),
    ],
)
def test_each_prediction_stays_with_its_row(scoring, unedited, tmp_path, name, call):
    mine = copy_that_changes(tmp_path, name, call)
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
    ("name", "row"), [("task.tables", "{'label': 'positive'}"), ("features", "{'labels': 1}")]
)
def test_the_file_has_the_labels_that_were_scored(scoring, tmp_path, name, row):
    mine = copy_that_changes(tmp_path, name, f".map(lambda _: {row})")
    script(mine, f"{scoring} --output_dir {tmp_path}/out").ok()
    assert {row["label"] for row in lines(tmp_path / "out/eval_predictions.jsonl")} == {"POSITIVE"}


@pytest.fixture(scope="module")
def weighted(flags, tmp_path_factory):
    """A command for one step on all rows with their weights, and the unedited script's model after it."""
    folder = tmp_path_factory.mktemp("weighted")
    with (SAMPLES / "reviews_train.csv").open() as source, (folder / "train.csv").open("w") as target:
        rows = [[row["text"], row["label"], number % 5] for number, row in enumerate(csv.DictReader(source))]
        csv.writer(target).writerows([["text", "label", "weight"], *rows])
    one_step = "--per_device_train_batch_size 128 --max_steps 1 --optim sgd --learning_rate 1"
    command = f"{flags('glue')} --do_train --train_file {folder}/train.csv {one_step}"
    script("glue", f"{command} --weight_column_name weight --output_dir {folder}/plain").ok()
    return f"{command} --weight_column_name weight", folder / "plain"


@pytest.mark.parametrize(
    ("name", "call"),
    [("task.tables", ".shuffle(seed=1)"), ("features", ".shuffle(seed=1)"), ("batch", "[::-1]")],
)
def test_each_weight_stays_with_its_row(weighted, tmp_path, name, call):
    command, expected = weighted
    script(copy_that_changes(tmp_path, name, call), f"{command} --output_dir {tmp_path}/out").ok()
    assert weight_gap(expected, tmp_path / "out") < 1e-6


def test_a_format_that_lists_only_the_models_columns_keeps_the_weights(weighted, tmp_path):
    (command, expected), line = weighted, PLACES["features"]
    change = f"        features['train'].set_format('torch', {MODEL_COLUMNS})\n"
    script(
        edited("glue", tmp_path / "mine.py", line, change + line), f"{command} --output_dir {tmp_path}/out"
    ).ok()
    assert weight_gap(expected, tmp_path / "out") < 1e-6


def test_a_column_that_is_added_to_a_table_replaces_the_files(weighted, tmp_path):
    command, _ = weighted
    mine = copy_that_changes(tmp_path, "task.tables", ".map(lambda _: {'weight': 1.0})")
    script(mine, f"{command} --output_dir {tmp_path}/mine").ok()
    script("glue", f"{command.removesuffix('--weight_column_name weight')} --output_dir {tmp_path}/even").ok()
    assert weight_gap(tmp_path / "even", tmp_path / "mine") < 1e-6


def test_rows_keep_their_numbers_over_several_batches(flags, tmp_path):
    rows = [f"review {number},{'negative' if number % 7 else 'positive'}" for number in range(2100)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    files = f"--train_file {tmp_path}/rows.csv --validation_file {tmp_path}/rows.csv"
    command = f"{flags('glue')} {files} --do_train --max_steps 1 --do_eval --output_dir {tmp_path}/out"
    script(copy_that_changes(tmp_path, "batch", "[::-50]"), command).ok()
    found = [(int(row["id"]), row["label"]) for row in lines(tmp_path / "out/eval_predictions.jsonl")]
    assert sorted(found) == [(n, rows[n].split(",")[1]) for n in range(49, 2100, 50)]
    assert results(tmp_path / "out")["train_samples"] == 42


@pytest.mark.parametrize("extra", ["", "--dry_run"])
@pytest.mark.parametrize(
    ("task", "change", "words"),
    [
        ("glue", "features['validation'] = features['train']", "validation features cannot be traced"),
        ("glue", "features['validation'] = features['validation'].select([])", "No validation features"),
        (
            "qa",
            "task.tables['validation'] = task.tables['validation'].select(range(5))",
            "select the questions",
        ),
        ("clm", "features['validation'] = features['train']", "--validation_split_percentage"),
    ],
)
def test_what_could_not_be_reported_is_refused_before_the_training(
    flags, tmp_path, task, change, words, extra
):
    line = PLACES["features"]
    mine = edited(task, tmp_path / "mine.py", line, f"        {change}\n{line}")
    script(mine, f"{flags(task)} --do_train --do_eval {extra} --output_dir {tmp_path}/out").refused(words)
    assert not (tmp_path / "out/run_record.json").exists()


def test_features_of_another_split_are_refused(scoring, tmp_path):
    line = PLACES["features"]
    mine = edited(
        "glue", tmp_path / "mine.py", line, f"        features['test'] = features['validation']\n{line}"
    )
    script(mine, f"{scoring} --output_dir {tmp_path}/out", 2).refused("test features cannot be traced")


def test_a_table_that_changes_after_its_features_are_made_is_refused(scoring, tmp_path):
    line = PLACES["features"]
    change = "        task.tables['validation'] = task.tables['validation'].shuffle(seed=1)\n"
    mine = edited("glue", tmp_path / "mine.py", line, change + line)
    script(mine, f"{scoring} --output_dir {tmp_path}/out").refused("change no table after make_features")


def test_the_row_numbers_do_not_reach_a_collator_that_takes_all_columns(scoring, tmp_path):
    call = "model(**self.model_inputs(inputs))"
    mine = edited("glue", tmp_path / "mine.py", call, f"{call}\n        print('columns:', *inputs)")
    log = script(mine, f"{scoring} --remove_unused_columns false --output_dir {tmp_path}/out").ok().log
    assert "columns: input_ids" in log and "note:" not in log
    assert results(tmp_path / "out")["eval_samples"] == 45


@pytest.mark.parametrize(
    ("call", "extra"),
    [
        (".shuffle(seed=1)", ""),
        (".select(range(len(part) - 1))", ""),
        (".filter(lambda window: len(window['input_ids']) < 48)", ""),
        (".shuffle(seed=1)", "--max_seq_length 384"),  # each question has one window
    ],
)
def test_rearranged_windows_are_not_scored(flags, tmp_path, call, extra):
    mine = copy_that_changes(tmp_path, "features", call, "qa")
    command = f"{flags('qa')} --do_train --max_steps 1 --do_eval {extra} --output_dir {tmp_path}/out"
    script(mine, command).refused("select the questions")
    assert not (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        ("qa", ["input_ids", "attention_mask"]),
        ("clm", ["input_ids", "labels"]),
    ],
)
def test_a_format_changes_no_result(flags, tmp_path, task, shown):
    mine = copy_that_changes(tmp_path, "features", f".with_format('torch', {shown})", task)
    for folder, program in ("plain", task), ("mine", mine):
        script(
            program, f"{flags(task)} --do_train --max_steps 1 --do_eval --output_dir {tmp_path}/{folder}"
        ).ok()
    assert without_timings(results(tmp_path / "mine")) == without_timings(results(tmp_path / "plain"))


def test_the_interval_is_of_the_answers_that_tokenize_left(flags, tmp_path):
    line = "    pairs = tokenizer("
    change = """    batch["answers"] = [[text] for text in batch["context"]]
    batch["answer_starts"] = [[0]] * len(batch["id"])
"""
    command = f"{flags('qa')} --do_eval --allow_random_head --output_dir {tmp_path}/out"
    script(edited("qa", tmp_path / "mine.py", line, change + line), command).ok()
    scores = read(tmp_path / "out/eval_evidence.json")["sets"][0]["columns"]["score"]
    assert 100 * sum(scores) / len(scores) == pytest.approx(results(tmp_path / "out")["eval_f1"])


@pytest.mark.parametrize("is_chat", [False, True])
def test_bits_per_byte_counts_the_tokens_that_a_copy_leaves_scored(flags, models, tmp_path, is_chat):
    model = chats.save(tmp_path / "base") if is_chat else models / "gpt2"
    files = f"--validation_file {SAMPLES}/chat_dev.jsonl --block_size 256" if is_chat else ""
    change = """        ids = features["validation"][0]["input_ids"]
        print("scored:", *ids[4:9])
        labels = [token if 4 <= place < 9 else -100 for place, token in enumerate(ids)]
        features["validation"] = features["validation"].select([0]).map(lambda _: {"labels": labels})
"""
    mine = edited("clm", tmp_path / "mine.py", PLACES["features"], change + PLACES["features"])
    log = script(mine, f"{flags('clm', model)} {files} --do_eval --output_dir {tmp_path}/out").ok().log
    ids = [int(word) for word in log.split("scored:")[1].splitlines()[0].split()]
    size = len(AutoTokenizer.from_pretrained(model).decode(ids, skip_special_tokens=True).encode())
    scores = results(tmp_path / "out")
    assert scores["eval_bits_per_byte"] == pytest.approx(5 * scores["eval_loss"] / math.log(2) / size)
