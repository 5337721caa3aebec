"""The saved folder, used as its card shows, is the model that was scored."""

import contextlib
import io
import json
import re
import shutil
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

from tests.helpers import chats, plain, zoo
from tests.helpers.launch import SAMPLES, alone, edited, read, results, script, slow
from utils_common.storage import weights
from utils_common.training.checkpointer import Checkpointer

pytestmark = pytest.mark.cpu
LORA = "--use_peft --lora_dropout 0 --learning_rate 0.5"


def loss_by_the_card(folder, task):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        exec(code, names := {})
    return plain.loss(names["model"], folder, task).item()


def loss_of(folder, task):
    return plain.loss(plain.load(folder, task), folder, task).item()


def change(path, **settings):
    path.write_text(json.dumps(read(path) | settings))


QUICK = {
    ("glue", "lora", True, 1),
    ("qa", "full", False, 2),
    ("qa", "lora", True, 1),
    ("clm", "lora", False, 2),
}
GRID = [
    pytest.param(*case) if case in QUICK else slow(*case)
    for task in ("glue", "qa", "clm")
    for how in ("full", "lora")
    for case in ((task, how, tied, ranks) for tied in (True, False) for ranks in (1, 2))
]


@pytest.mark.parametrize(("task", "how", "tied", "ranks"), GRID)
def test_the_folder_reloads_to_the_reported_score(train, tmp_path, task, how, tied, ranks):
    base, out = zoo.save(tmp_path / "base", "llama", "clm", tie_word_embeddings=tied), tmp_path / "out"
    log = train(task, base, f"{LORA} --merge_adapter" * (how == "lora"), ranks).ok().log
    assert log.count("answers as the model in memory") == 1 + (how == "lora")
    reported = pytest.approx(results(out)["eval_loss"], abs=1e-4)
    assert alone(loss_by_the_card, out, task) == reported
    assert how == "full" or loss_of(out / "merged", task) == reported


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_layer_is_merged_into_that_layer_alone(train, tmp_path, layer):
    base, out = zoo.save(tmp_path / "base", "llama", "clm", tie_word_embeddings=True), tmp_path / "out"
    train("clm", base, f"{LORA} --merge_adapter --lora_target_modules q_proj,v_proj,{layer}").ok()
    reported = pytest.approx(results(out)["eval_loss"], abs=1e-4)
    assert loss_of(out / "merged", "clm") == reported == alone(loss_by_the_card, out, "clm")


@pytest.mark.parametrize("task", ["glue", "qa"])
def test_roberta_keeps_the_padding_id_that_it_counts_positions_from(train, tmp_path, task):
    train(task, zoo.save(tmp_path / "base", "roberta", None, pad_token_id=1, initializer_range=0.3)).ok()
    assert read(tmp_path / "out/config.json")["pad_token_id"] == 1
    assert loss_of(tmp_path / "out", task) == pytest.approx(results(tmp_path / "out")["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("extra", ["", f"{LORA} --merge_adapter"])
def test_the_folder_has_the_bases_settings(tmp_path, extra):
    base = chats.save(tmp_path / "base")
    change(base / "generation_config.json", temperature=0.6, _from_model_config=False)
    change(base / "tokenizer_config.json", padding_side="left")
    (base / "preprocessor_config.json").write_text('{"size": 7}')
    command = f"--model_name_or_path {base} --train_file {SAMPLES}/chat_dev.jsonl --do_train --max_steps 1"
    script("clm", f"{command} {extra} --output_dir {tmp_path}/out").ok()
    out = tmp_path / ("out/merged" if extra else "out")
    assert read(out / "config.json") == read(base / "config.json") and read(out / "config.json")["use_cache"]
    assert transformers.GenerationConfig.from_pretrained(out).temperature == 0.6
    assert transformers.AutoTokenizer.from_pretrained(out).padding_side == "left"
    assert read(out / "preprocessor_config.json") == {"size": 7}


@pytest.mark.parametrize(("kind", "side"), [("llama", "left"), ("gpt2", "right")])
def test_a_classifier_keeps_its_bases_side_unless_that_changes_its_answers(train, tmp_path, kind, side):
    base = zoo.save(tmp_path / "base", kind, "clm", initializer_range=0.3)
    change(base / "tokenizer_config.json", padding_side="left")
    train("glue", base).ok()
    model, tokenizer = (
        plain.load(tmp_path / "out", "glue"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    together = model(**tokenizer(plain.TEXTS, padding=True, return_tensors="pt")).logits
    each = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in plain.TEXTS])
    assert tokenizer.padding_side == side and torch.allclose(together, each, atol=1e-4)


def test_the_tokenizer_is_the_same_from_a_cold_cache_and_a_warm_one(flags, models, tmp_path):
    for name in ("cold", "warm"):
        command = f"{flags('glue')} --do_train --max_steps 1 --cache_dir {tmp_path}/cache"
        script("glue", f"{command} --output_dir {tmp_path}/{name}").ok()
        assert read(tmp_path / name / "tokenizer.json") == read(models / "bert/tokenizer.json")


def test_lora_trains_token_rows_of_a_tied_model_under_fsdp(tmp_path):
    base = chats.save(tmp_path / "base", tie_word_embeddings=True)
    files = f"--train_file {SAMPLES}/chat_dev.jsonl --validation_file {SAMPLES}/chat_dev.jsonl"
    command = f"--model_name_or_path {base} {files} {plain.STEPS} --do_eval {LORA} --merge_adapter"
    for name, extra in ("ddp", ""), ("fsdp", "--fsdp"):
        script("clm", f"{command} {extra} --output_dir {tmp_path}/{name}", 2).ok()
    assert read(tmp_path / "fsdp/adapter_config.json")["trainable_token_indices"]
    assert read(tmp_path / "fsdp/merged/config.json")["tie_word_embeddings"]
    assert results(tmp_path / "fsdp") == pytest.approx(results(tmp_path / "ddp"), rel=1e-4)


def test_an_adapter_of_a_half_precision_base_passes_the_check(train, tmp_path):
    base = zoo.save(tmp_path / "base", "llama", "clm", initializer_range=0.3)
    plain.load(base, "clm").bfloat16().save_pretrained(base)
    assert "answers as the model in memory" in train("glue", base, LORA).ok().log


def spoil_after_the_save(folder, how):
    save = Checkpointer.save_model

    def spoiling(self, *arguments):
        save(self, *arguments)
        if how == "a setting":
            change(folder / "config.json", hidden_act="relu")
        elif how == "the tokenizer":
            zoo.tokenizer("roberta").save_pretrained(folder)
        elif how == "a missing file":
            (folder / "model.safetensors").unlink()
        elif self.is_writer:
            tensors = safetensors.torch.load_file(folder / "model.safetensors")
            tensors["model.norm.weight"] = tensors["model.norm.weight"] * 1.01
            safetensors.torch.save_file(tensors, folder / "new", {"format": "pt"})
            (folder / "new").replace(folder / "model.safetensors")

    Checkpointer.save_model = spoiling


@pytest.mark.parametrize(
    ("place", "how", "ranks"),
    [
        ("out", "a weight", 2),
        ("out/merged", "a weight", 1),
        *(("out", how, 1) for how in ("a setting", "the tokenizer", "a missing file")),
    ],
)
def test_a_spoilt_folder_fails_the_run_which_keeps_its_checkpoint(train, tmp_path, place, how, ranks):
    base = zoo.save(tmp_path / "base", "llama", "clm", initializer_range=0.3)
    extra = "--save_strategy epoch " + f"{LORA} --merge_adapter" * ("merged" in place)
    job = train("clm", base, extra, ranks, before=partial(spoil_after_the_save, tmp_path / place, how))
    job.refused(f"{tmp_path / place} is not the model that was scored")
    assert not read(tmp_path / "out/run_record.json")["finished"]
    assert "checkpoint-2" in train("clm", base, extra, ranks).ok().log


LOADED = "    def compute_metrics"


def test_a_layer_that_the_models_class_lacks_is_refused_before_the_first_step(train, tmp_path):
    edit = "    model.classifier = nn.Sequential(nn.Tanh(), model.classifier)\n"
    mine, base = (
        edited("glue", tmp_path / "mine.py", LOADED, edit + LOADED),
        zoo.save(tmp_path / "base", "bert", None),
    )
    train("glue", base, program=mine).refused("classifier.1.weight", "subclass")
    assert not (tmp_path / "out/run_record.json").exists()
    train("glue", base, "--check_saved_model false", program=mine).ok()


OWN_CLASS = """
from transformers import BertForSequenceClassification
class Mine(BertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        self.classifier = nn.Sequential(nn.Tanh(), self.classifier)
        self.post_init()

def main("""


def test_a_users_own_class_is_saved_and_only_it_loads_its_head(train, tmp_path):
    mine = edited(
        "glue",
        tmp_path / "mine.py",
        "def main(",
        OWN_CLASS,
        "load_model(AutoModelForSequenceClassification)",
        "load_model(Mine)",
    )
    train("glue", zoo.save(tmp_path / "base", "bert", None), program=mine).ok()
    assert "Mine.from_pretrained" in (tmp_path / "out/README.md").read_text()
    shutil.move(tmp_path / "out", tmp_path / "own")
    train("glue", tmp_path / "own").refused("classifier.1.weight", "--drop_unused_weights")
    train("glue", tmp_path / "own", "--drop_unused_weights").ok()


def test_a_pretraining_head_is_dropped_without_a_word(train, tmp_path):
    base = zoo.save(tmp_path / "base", "bert", None)
    transformers.AutoModelForPreTraining.from_pretrained(base).save_pretrained(base)
    change(base / "config.json", architectures=["BertForMaskedLM"])  # as in bert-base-cased
    train("qa", base).ok()


@pytest.fixture
def adapter(train, tmp_path):
    train("clm", zoo.save(tmp_path / "base", "llama", "clm"), f"{LORA} --lora_r 8 --merge_adapter").ok()
    return shutil.move(tmp_path / "out", tmp_path / "adapter")


def test_an_adapter_refuses_a_base_that_has_changed(train, adapter, tmp_path):
    model, again = plain.load(tmp_path / "base", "clm"), "--overwrite_output_dir"
    (tmp_path / "base/model.safetensors").rename(tmp_path / "former")
    torch.save(model.state_dict(), tmp_path / "base/pytorch_model.bin")  # the same weights, in another format
    train("clm", adapter).ok()
    model.model.norm.weight.data = model.model.norm.weight.data * 2
    model.save_pretrained(tmp_path / "base")
    train("clm", adapter, again).refused("have changed since this adapter was trained")
    config = read(adapter / "task_config.json")
    del config[weights.BASE_DIGEST]  # as in earlier releases
    (adapter / "task_config.json").write_text(json.dumps(config))
    train("clm", adapter, again).ok()


def test_flags_that_an_adapter_would_ignore_are_refused(train, adapter, tmp_path):
    for extra in ("--lora_r 64", "--lora_r 16", "--lora_target_modules q_proj"):
        train("clm", adapter, extra).refused(f"{extra.split()[0]} ", "would do nothing")
    train("clm", adapter, "--use_peft --lora_r 8").ok()
    train("clm", adapter, "--overwrite_output_dir").ok()
    script("clm", f"{tmp_path}/out/run_settings.json").ok()  # it lists lora_r, at its default


def test_a_run_never_deletes_the_merged_model_that_it_starts_from(train, adapter, tmp_path):
    data = plain.write_data(tmp_path / "rows.jsonl", "clm")
    script(
        "clm", f"--model_name_or_path {adapter} {data} --do_eval --merge_adapter --output_dir {tmp_path}/out"
    ).ok()
    train("clm", tmp_path / "out/merged").refused("which it starts from")
    assert (tmp_path / "out/merged/model.safetensors").exists()
