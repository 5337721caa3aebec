"""Flags, settings files, refusals, and the hub."""

import json
import os
import re
from functools import partial

import datasets
import pytest

from tests.helpers import tiny
from tests.helpers.launch import INPUTS, ROOT, SAMPLES, commands, read, results, script, spawn
from utils_common import quick_help

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("--max_seq_lenght 5", "Did you mean --max_seq_length?"),
        ("--learning 5", "no flag --learning."),
        ("--warmup_ratio 0.1", "--warmup_steps"),
        ("--save_safetensors true", "always saved as safetensors"),
        ("--torch_dtype bfloat16", "use --dtype"),
        ("--use_auth_token", "Use --token"),
        ("--no_cuda --sead 1 --no-cuda", "Use --use_cpu.\nThere is no flag --sead. Did you mean --seed?"),
        ("--max_eval_samples 0", "at least 1"),
        ("--task_name imdb", "must be one of cola"),
        ("--batch_eval_metrics", "each rank sees only its own batches"),
        ("--auto_find_batch_size", "changes the global batch"),
        ("--ignore_data_skip", "some rows twice"),
        ("--deepspeed config.json", "Use --fsdp"),
        ("--train_sampling_strategy group_by_length", "depend on the launch"),
        ("--eval_do_concat_batches False", "sorted by length"),
        ("""--accelerator_config '{"split_batches": true}'""", "split_batches"),
        ("--fsdp", "Launch with torchrun"),
        ("--fp16", "needs a GPU"),
        ("--early_stopping_patience 2", "needs --metric_for_best_model"),
        ("--load_best_model_at_end", "save and eval strategy"),
        ("--do_predict", "Give --test_file"),
        ("--validation_file nowhere.csv", "no file nowhere.csv"),
        ("--model_name_or_path ./nowhere", "Cannot load ./nowhere"),
        ("--metric ./nowhere.py", "cannot load ./nowhere.py"),
    ],
)
def test_a_mistake_gets_one_message(flags, tmp_path, extra, words):
    script("glue", f"{flags('glue')} --do_eval --output_dir {tmp_path} {extra}").refused(words)


def test_fsdp_version_one_is_refused(flags, tmp_path):
    (tmp_path / "fsdp.json").write_text('{"version": 1}')
    command = f"{flags('glue')} --do_eval --fsdp --fsdp_config {tmp_path}/fsdp.json --output_dir {tmp_path}"
    script("glue", command, 2).refused("version 1 is not supported")


def ask_for_parallelism(folder, way):
    from accelerate import ParallelismConfig

    model = tiny.bert()
    if way == "accelerate config":
        os.environ["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    elif way == "model":
        model._is_distributed_loading_by_transformers = True
    tiny.trainer(
        folder, model, parallelism_config=ParallelismConfig(**{way: 2}) if way.endswith("size") else None
    )


@pytest.mark.parametrize("way", ["tp_size", "cp_size", "accelerate config", "model"])
def test_tensor_and_context_parallelism_are_refused(tmp_path, way):
    job = spawn(2, ask_for_parallelism, tmp_path, way)
    assert job.codes == [1, 1]
    assert "UserError" in job.log and "share rows" in job.log


def count_gpus_used():
    import torch

    from utils_common import TrainingArguments

    torch.cuda.device_count = lambda: 2
    torch.cuda.is_available = lambda: False  # a CUDA build would believe the count, and look for a driver
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cpu")
    return TrainingArguments(per_device_eval_batch_size=8).eval_batch_size


def test_plain_python_never_falls_into_data_parallel():
    job = spawn(1, count_gpus_used).ok()
    assert job.values == [8] and "Using one of 2 GPUs" in job.log


def test_a_yaml_file_is_read_as_flags_are(models, tmp_path):
    path = tmp_path / "run.yml"
    settings = (
        f"\ufeffmodel_name_or_path: {models}/sentiment\r\nvalidation_file: "
        f"{INPUTS}/glue/clean.csv\r\ndo_eval: yes\r\n"
        f"learning_rate: 2e-5\r\neval_strategy: no\r\nreport_to: none\r\noutput_dir: {tmp_path}\r\n"
    )
    path.write_text(settings)
    script("glue", f"--local-rank=0 {path} --max_eval_samples 2").ok()
    used = read(tmp_path / "eval_settings.json")
    assert (used["learning_rate"], used["eval_strategy"], results(tmp_path)["eval_samples"]) == (
        2e-5,
        "no",
        2,
    )
    assert not (tmp_path / "runs").exists()
    for line, words in ("max_step: 3", "Did you mean --max_steps"), ("seed: many", "'many' is not a value"):
        path.write_text(settings + line)
        script("glue", str(path)).refused("run.yml", words)


def test_a_token_stays_out_of_error_messages(tmp_path):
    (tmp_path / "run.yaml").write_text("token: hf_secret: [")
    for command in ("--tokn hf_secret", "--tokn=hf_secret", f"{tmp_path}/run.yaml"):
        assert "hf_secret" not in script("qa", command).refused().log


@pytest.mark.parametrize("task", ["glue", "qa", "clm"])
def test_the_long_help_opens_with_an_example_and_has_each_flag_of_the_short_one(task):
    text = script(task, "--help all").log
    parts = "torchrun", quick_help.COMMON_FLAGS, "  --lora_r", "\nTraining:", "  --adam_beta1", "\nHub:"
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    listed = re.findall(r"^  (--\w+)", text.replace(quick_help.COMMON_FLAGS, ""), re.MULTILINE)
    assert set(re.findall(r"--\w+", quick_help.COMMON_FLAGS)) < set(listed)


@pytest.mark.parametrize("name", ["run_glue", "run_qa", "run_clm", "new_task/run_ner"])
def test_the_short_help_does_not_wait_for_torch(name):
    log = commands(f"-X importtime {ROOT}/examples/{name}.py --help").ok().log
    assert "torchrun" in log and quick_help.COMMON_FLAGS in log and "--help all" in log
    assert not re.search(r"\| +(torch|numpy|transformers)$", log, re.MULTILINE)


def stand_in_for_the_hub(folder):
    asked, load = [], datasets.load_dataset

    def load_dataset(name, config, streaming, **_):
        asked.append((name, config))
        return load(str(folder), streaming=streaming)

    datasets.load_dataset = load_dataset
    return asked


def hub_rows(task):
    if task == "glue":
        rows = datasets.Dataset.from_dict(
            {"sentence": ["a joy", "a pain", "superb"], "label": [1, 0, 1], "idx": [0, 1, 2]}
        )
        return rows.cast_column("label", datasets.ClassLabel(names=["negative", "positive"]))
    if task == "clm":
        return datasets.Dataset.from_dict({"text": ["The sea is calm.", "", "The sea is rough."]})
    return datasets.Dataset.from_list(
        [json.loads(line) | {"title": "t"} for line in (INPUTS / "qa/rows.jsonl").open()][:3]
    )


@pytest.mark.parametrize(
    ("task", "extra", "asked"),
    [
        ("qa", "--dataset_name squad", ("rajpurkar/squad", None)),
        ("qa", "--dataset_name squad_v2 --version_2_with_negative", ("rajpurkar/squad_v2", None)),
        ("glue", "--task_name SST2", ("nyu-mll/glue", "sst2")),
        ("glue", "--dataset_name glue --dataset_config_name sst2", ("nyu-mll/glue", "sst2")),
        ("clm", "--dataset_name someone/corpus --dataset_config_name en", ("someone/corpus", "en")),
        ("clm", "--dataset_name someone/corpus --streaming", ("someone/corpus", None)),
    ],
)
def test_the_hub_is_asked_for_the_full_name(models, tmp_path, task, extra, asked):
    for split in ("train", "validation"):
        hub_rows(task).to_parquet(tmp_path / "hub" / f"{split}.parquet")
    model = models / ("gpt2" if task == "clm" else "bert")
    command = (
        f"--model_name_or_path {model} {extra} --do_train --do_eval --max_steps 2 --output_dir {tmp_path}/out"
    )
    (tmp_path / "glue").mkdir()  # it must not hide the hub's
    job = script(task, command, before=partial(stand_in_for_the_hub, tmp_path / "hub"), cwd=tmp_path).ok()
    assert job.values == [[asked]]
    assert results(tmp_path / "out")["eval_samples"] == 3


def test_a_metric_module_runs_on_several_ranks(flags, tmp_path):
    script(
        "glue",
        f"{flags('glue')} --do_eval --allow_random_head --metric {SAMPLES.parent}/error_rate.py "
        f"--output_dir {tmp_path}",
        3,
    ).ok()
    scores = results(tmp_path)
    assert scores["eval_error_rate"] == pytest.approx(1 - scores["eval_accuracy"])


@pytest.mark.parametrize(
    "words",
    [
        "'--token s3cretWord'",
        "--tokens3cretWord",
        "--do_train s3cretWord",
        "--seed s3cretWord",
        "--token:s3cretWord",
    ],
)
def test_a_stray_word_is_never_repeated(words):
    assert "s3cret" not in script("qa", words).refused("Error").log


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.yaml", "token:secret: 1", "token has run together"),
        ("a.yaml", "hf_secret: 1", "not shown"),
        ("a.yaml", "seed: 1\n  token:secret", "not a value that seed takes"),
        ("a.yaml", ALIASES, "20 aliases"),
        ("a.yaml", "a: &a [*a]", "10 levels"),
        ("a.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a,' * 15}]", "1,000,000 bytes"),
        ("a.yaml", "[" * 100_000, "10 levels"),
        ("a.json", "[" * 100_000, "10 levels"),
        ("a.json", " " * 1_000_001, "1,000,000 bytes"),
    ],
    ids=range(9),
)
def test_a_settings_file_has_limits_and_keeps_its_secrets(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    assert "secret" not in script("qa", name, cwd=tmp_path).refused(name, words).log


def test_a_schedulers_arguments_are_settled_before_the_data_is_read(models):
    command = f"--model_name_or_path {models}/gpt2 --do_train --train_file absent.txt"
    command += " --lr_scheduler_type cosine_with_min_lr"
    script("clm", command).refused("min_lr", "--lr_scheduler_kwargs")
    script("clm", f"""{command} --lr_scheduler_kwargs '{{"min_lr": 1e-6}}'""").refused("no file absent.txt")
