"""The pretrained weights are really used, and what starts at random is trained or refused."""

import peft
import pytest
import safetensors.torch
import torch

from tests.helpers import plain, zoo
from tests.helpers.launch import results, slow

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_qa_starts_from_a_language_models_backbone(run, tmp_path, kind):
    base = zoo.save(tmp_path / "base", kind, "clm")
    assert "2 tensors do not come from" in run("qa", base, f"{plain.STEPS} --learning_rate 0").ok().log
    assert plain.gap(plain.load(tmp_path / "out", "qa").base_model, plain.load(base, "clm").base_model) == 0


@pytest.mark.parametrize("task", ["glue", "qa", "clm"])
def test_a_backbone_that_is_mostly_missing_is_an_error(run, tmp_path, task):
    path = zoo.save(tmp_path / "base", "llama", "clm") / "model.safetensors"
    renamed = {
        name.replace("layers", "blocks"): value for name, value in safetensors.torch.load_file(path).items()
    }
    safetensors.torch.save_file(renamed, path)
    run(task, path.parent, plain.STEPS).refused("lacks 18 of the 20 tensors")


@pytest.mark.parametrize("task", ["glue", "qa", "clm"])
def test_a_random_head_is_scored_only_on_request(run, tmp_path, task):
    base = zoo.save(tmp_path / "base", "llama", None)
    run(task, base, "--do_eval").refused("start at random", "--allow_random_head")
    run(task, base, "--do_eval --allow_random_head").ok()


def test_an_adapter_for_another_task_has_no_head_to_score(run, models, tmp_path):
    run("clm", models / "gpt2", f"{plain.STEPS} --use_peft").ok()
    run("glue", tmp_path / "out", "--do_eval", out="again").refused("another task")


def test_a_model_that_sees_the_future_is_no_language_model(run, tmp_path):
    run("clm", zoo.save(tmp_path / "both", "bert", "clm"), plain.STEPS, 2).refused("bidirectional")
    run("clm", zoo.save(tmp_path / "one", "bert", "clm", is_decoder=True), plain.STEPS).ok()


@pytest.mark.parametrize(("names", "is_kept"), [(("ham", "spam"), False), (("positive", "negative"), True)])
def test_as_many_other_labels_get_a_new_head(run, tmp_path, names, is_kept):
    base = zoo.save(tmp_path / "base", "roberta", "glue", id2label=dict(enumerate(names)))
    run("glue", base, f"{plain.STEPS} --learning_rate 0 --ignore_mismatched_sizes").ok()
    old, new = plain.load(base, "glue"), plain.load(tmp_path / "out", "glue")
    assert torch.equal(old.classifier.out_proj.weight, new.classifier.out_proj.weight) == is_kept
    assert plain.gap(old.base_model, new.base_model) == 0


@pytest.mark.parametrize("extra", ["", "--use_peft"])
@pytest.mark.parametrize(
    ("kind", "task"), [("bert", "glue"), slow("bert", "qa"), slow("gpt2", "clm"), ("llama", "clm")]
)
def test_added_tokens_get_rows_that_are_trained_and_saved(run, tmp_path, kind, task, extra):
    base, tokenizer = zoo.save(tmp_path / "base", kind, task), zoo.tokenizer(kind)
    tokenizer.add_tokens(["zyzzyva"])
    tokenizer.save_pretrained(tmp_path / "words")
    texts = [f"{text} zyzzyva too" for text in plain.TEXTS]
    run(task, base, f"{plain.STEPS} --do_eval --tokenizer_name {tmp_path}/words {extra}", 2, texts=texts).ok()
    run(task, tmp_path / "out", "--do_eval", out="again", texts=texts).ok()
    assert results(tmp_path / "again")["eval_loss"] == results(tmp_path / "out")["eval_loss"]

    model = old = plain.load(base, task)
    layers = [
        layer for layer in (old.get_input_embeddings(), old.get_output_embeddings()) if layer is not None
    ]
    means = [layer.weight.mean(0).detach() for layer in layers]  # where new rows start
    if extra:
        model.resize_token_embeddings(len(tokenizer))
        model = peft.PeftModel.from_pretrained(model, tmp_path / "out").merge_and_unload()
    else:
        model = plain.load(tmp_path / "out", task)
    for layer, mean in zip(
        (model.get_input_embeddings(), model.get_output_embeddings()), means, strict=False
    ):
        assert (layer.weight[-1] - mean).abs().max() > 1e-4
    expected = plain.loss(model, tmp_path / "words", task, texts).item()
    assert results(tmp_path / "out")["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_added_tokens_in_spare_rows_are_trained_under_lora(run, tmp_path):
    base, tokenizer = zoo.save(tmp_path / "base", "gpt2", "clm", vocab_size=416), zoo.tokenizer("gpt2")
    tokenizer.add_tokens(["joy"])
    tokenizer.save_pretrained(tmp_path / "words")
    run("clm", base, f"{plain.STEPS} --use_peft --tokenizer_name {tmp_path}/words").ok()
    merged = peft.PeftModel.from_pretrained(plain.load(base, "clm"), tmp_path / "out").merge_and_unload()
    moved = (merged.lm_head.weight != plain.load(base, "clm").lm_head.weight).any(dim=1)
    assert moved.nonzero().tolist() == [[400]]


def test_an_untrained_encoder_is_refused_in_bfloat16_too(run, tmp_path):
    base = zoo.save(tmp_path / "base", "bert", "clm", initializer_range=0.02)
    run("clm", base, f"{plain.STEPS} --dtype bfloat16").refused("bidirectional")
    run("clm", zoo.save(tmp_path / "experts", "mixtral", "clm"), "--do_eval --dtype bfloat16").ok()


def test_a_missing_token_embedding_is_an_error(run, tmp_path):
    path = zoo.save(tmp_path / "base", "llama", "clm") / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    del weights["model.embed_tokens.weight"]
    safetensors.torch.save_file(weights, path)
    run("clm", path.parent, plain.STEPS).refused("token embedding would start at random")
