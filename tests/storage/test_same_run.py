"""What makes two launches one run, and what happens when stored bytes have changed."""

import shutil
from functools import partial

import pytest

from tests.helpers import faults
from tests.helpers.launch import SAMPLES, edited, results, script, weight_gap

pytestmark = pytest.mark.cpu
KILL = partial(faults.at_step, 3, faults.kill)
WAYS_ON = ("--resume_from_checkpoint true", "--resume_from_checkpoint false")


def test_a_mended_loss_is_another_run_and_the_refusal_says_what_to_do(flags, tmp_path):
    command = f"{flags('glue')} --do_train --max_steps 4 --save_steps 2 --output_dir {tmp_path}"
    (tmp_path / "helper.py").write_text("SCALE = 1")
    imports = f"import sys\nsys.path.append({str(tmp_path)!r})\nimport helper\nfrom utils_glue"
    copy = edited(
        "glue",
        tmp_path / "mine.py",
        "from utils_glue",
        imports,
        "losses.sum()",
        "helper.SCALE * losses.sum()",
    )
    for name in ("comment", "on", "anew"):
        script(copy, f"{command}/{name}", before=KILL)
    edited(copy, copy, "def main", "# A comment changes nothing.\ndef main")
    assert "resuming from" in script(copy, f"{command}/comment").ok().log

    (tmp_path / "helper.py").write_text("SCALE = -10")
    script(copy, f"{command}/on").refused("the code differs in helper", *WAYS_ON)
    edited(copy, copy, "helper.SCALE *", "2 * helper.SCALE *")
    log = script(copy, f"{command}/on {WAYS_ON[0]}").ok().log
    assert "resuming from" in log and "although the code differs in the script, helper" in log
    assert "resuming from" not in script(copy, f"{command}/anew {WAYS_ON[1]}").ok().log
    script(copy, f"{command}/fresh").ok()
    assert (
        weight_gap(tmp_path / "anew", tmp_path / "fresh")
        == 0
        < weight_gap(tmp_path / "on", tmp_path / "fresh")
    )


def test_the_base_model_counts_by_its_content_and_not_by_its_path(train, models, tmp_path):
    base = shutil.copytree(models / "bert", tmp_path / "base")
    train(f"--model_name_or_path {base}", before=KILL)
    faults.flip_a_bit(base / "model.safetensors", -12)
    train(f"--model_name_or_path {base}").refused("the starting weights differ", *WAYS_ON)
    train(f"--model_name_or_path {models}/bert-dropout").refused(
        "model settings differ in", "hidden_dropout_prob"
    )
    assert "resuming from" in train().ok().log


def test_false_starts_anew_but_spares_a_finished_model(train):
    train(before=KILL)
    assert "resuming from" not in train(WAYS_ON[1]).ok().log
    train(WAYS_ON[1]).refused("a finished run")


def test_evaluation_flags_count_only_where_they_pick_the_model(flags, tmp_path):
    command = f"{flags('qa')} --do_train --max_steps 4 --save_steps 2 --eval_strategy steps --eval_steps 2"
    plain, best = (
        f"{command} --output_dir {tmp_path}/a",
        f"{command} --load_best_model_at_end --output_dir {tmp_path}/b",
    )
    for run in (plain, best):
        script("qa", run, before=KILL)
    assert "resuming from" in script("qa", f"{plain} --max_eval_samples 10 --n_best_size 5").ok().log
    script("qa", f"{best} --max_eval_samples 10").refused("max_eval_samples was None, now 10", "undo that")
    assert "resuming from" in script("qa", f"{best} --n_best_size 5").ok().log


@pytest.mark.parametrize("place", ["outputs/first", "."])
def test_a_run_resumes_inside_its_data_folder(models, tmp_path, place):
    for split, name in (("train", "train"), ("validation", "dev")):
        shutil.copy(SAMPLES / f"reviews_{name}.csv", tmp_path / f"{split}.csv")
    command = (
        f"--model_name_or_path {models}/bert --dataset_name {tmp_path} --do_train --do_eval --max_steps 4"
    )
    script("glue", f"{command} --save_steps 2 --output_dir {tmp_path}/{place}", before=KILL)
    assert "resuming from" in script("glue", f"{command} --output_dir {tmp_path}/{place}").ok().log
    script("glue", f"{command} --output_dir {tmp_path}/second").ok()
    assert results(tmp_path / "second") == results(tmp_path / place)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "checkpoint.json"])
def test_one_flipped_bit_sends_a_run_back_to_the_last_intact_checkpoint(train, tmp_path, name):
    train(f"--save_steps 1 --output_dir {tmp_path}/whole").ok()
    train("--save_steps 1", before=KILL)
    path = tmp_path / "out/checkpoint-2" / name
    faults.flip_a_bit(path, path.read_bytes().find(b'"unlogged_loss": ') + 19 if "json" in name else 3000)
    train(f"--resume_from_checkpoint {path.parent}").refused("damaged")
    log = train("--save_steps 1").ok().log
    assert f"Warning: {path.parent} is damaged, so the run goes on from {tmp_path}/out/checkpoint-1" in log
    assert weight_gap(tmp_path / "out", tmp_path / "whole") == 0


def test_a_damaged_best_checkpoint_is_never_loaded(train, tmp_path):
    best = "--load_best_model_at_end --eval_strategy steps --eval_steps 1 --save_steps 1 --learning_rate 0"
    train(best, before=KILL)
    faults.flip_a_bit(tmp_path / "out/checkpoint-1/model.safetensors")
    train(best).refused("checkpoint-1, is gone or damaged")


@pytest.mark.parametrize("content", ['{"format": 1, "fini', "[]", "{}"])
def test_a_damaged_record_gets_a_message(train, tmp_path, content):
    train(before=KILL)
    (tmp_path / "out/run_record.json").write_text(content)
    train(ranks=2).refused("run_record.json is damaged")
    train("--overwrite_output_dir").ok()


def append_to(path):
    with path.open("a") as file:
        file.write("A new line.\n")


def test_a_file_that_changes_under_a_stream_stops_the_run(flags, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("The sea is calm today.\n" * 50)
    command = (
        f"{flags('clm')} --train_file {path} --streaming --do_train --max_steps 9 --output_dir {tmp_path}"
    )
    script("clm", f"{command}/touched", before=partial(faults.at_step, 1, path.touch)).ok()
    job = script("clm", f"{command}/changed", before=partial(faults.at_step, 1, partial(append_to, path)))
    job.refused(f"{path} has changed")


def test_a_signal_in_the_closing_evaluation_costs_no_training_under_save_only_model(train, tmp_path):
    command = "--do_eval --save_only_model"
    train(f"{command} --output_dir {tmp_path}/whole").ok()
    train(command, before=partial(faults.at_step, 4, faults.terminate, None, "on_prediction_step"))
    assert "checkpoint-4" in train(command).ok().log
    assert results(tmp_path / "out") == results(tmp_path / "whole")


def test_the_evaluation_interval_counts_where_it_picks_the_model(train):
    best = "--load_best_model_at_end --eval_strategy steps --eval_steps"
    train(f"{best} 1", before=KILL)
    train(f"{best} 2").refused("eval_steps was 1", "now 2")


def test_a_copy_of_the_installed_script_counts_as_other_code(flags, tmp_path):
    (tmp_path / "site-packages").mkdir()
    command = f"{flags('glue')} --do_train --max_steps 4 --save_steps 2 --output_dir {tmp_path}/out"
    script(edited("glue", tmp_path / "site-packages/run_glue.py"), command, before=KILL)
    script(edited("glue", tmp_path / "a.py", "losses.sum()", "-losses.sum()"), command).refused(
        "code differs"
    )
    assert "resuming from" in script(edited("glue", tmp_path / "b.py", "Fine-tune", "Tune"), command).ok().log


def test_nodes_that_differ_on_resuming_touch_nothing(train, tmp_path):
    train("--per_device_train_batch_size 16", before=KILL)
    for node, wish in enumerate(("false", "null")):
        (tmp_path / f"{node}.yaml").write_text(f"resume_from_checkpoint: {wish}")
    job = train(first=f"{tmp_path}/{{node}}.yaml", ranks=2, nodes=2)
    job.refused("--resume_from_checkpoint is none, not false")
    assert (tmp_path / "out/checkpoint-2").exists()
