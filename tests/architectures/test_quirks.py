"""What single kinds of model do differently, and that it changes no result."""

import json

import pytest
import torch
import transformers

from tests.helpers import chats, plain, tiny, zoo
from tests.helpers.launch import lines, results, script, spawn, weight_gap
from utils_common import PadCollator, Trainer, anatomy
from utils_common.training import probes

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("kind", ["mobilebert", "convbert", "fnet", "big_bird", "bert", "longformer", "t5"])
def test_the_probe_finds_where_padding_matters(kind):
    model = zoo.HEADS["glue"].from_config(zoo.config(kind))
    assert probes.find_traits(model, "right").takes_padding == (kind in ("bert", "longformer", "t5"))


def check_against_plain_loop(run, base, task, extra="", texts=plain.TEXTS):
    run(task, base, f"{plain.STEPS} --do_eval {extra}", 2, texts=texts).ok()
    out, expected = base.with_name("out"), plain.train(base, task, texts)
    assert plain.gap(plain.load(out, task), expected) < 1e-5
    for model in (expected, plain.load(out, task)):
        assert results(out)["eval_loss"] == pytest.approx(
            plain.loss(model, base, task, texts).item(), abs=1e-5
        )


def test_such_a_model_is_not_padded_on_request_either(run, tmp_path):
    check_against_plain_loop(run, zoo.save(tmp_path / "base", "fnet", "glue"), "glue", "--pad_to_max_length")


def train_with_a_loss_of_unknown_kind(folder):
    class Mine(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    model = zoo.HEADS["glue"].from_config(zoo.config("convbert"))
    tiny.trainer(folder, model, Mine, {"train_dataset": tiny.rows(8)}).train()


def test_a_loss_of_your_own_must_say_whether_its_rows_may_be_parted(tmp_path):
    assert "set loss_is_plain_mean = True" in spawn(1, train_with_a_loss_of_unknown_kind, tmp_path).log


@pytest.mark.parametrize(("kind", "end"), [("bart", " </s> it is"), ("t5", " </s> it is"), ("gpt2", "<end>")])
def test_a_text_may_hold_the_end_token(run, tmp_path, kind, end):
    texts = [text + end if number % 3 == 0 else text for number, text in enumerate(plain.TEXTS)]
    check_against_plain_loop(run, zoo.save(tmp_path / "base", kind, "glue"), "glue", texts=texts)


def test_label_smoothing_predicts_the_next_token_under_fsdp(run, tmp_path):
    base = zoo.save(tmp_path / "base", "llama", "clm")
    for name, extra in ("plain", ""), ("sharded", "--fsdp"):
        run("clm", base, f"{plain.STEPS} --label_smoothing_factor 0.1 {extra}", 2, out=name).ok()
    assert weight_gap(tmp_path / "plain", tmp_path / "sharded") < 1e-5


def test_a_routers_loss_leaves_out_the_padding(run, tmp_path):
    base = zoo.save(tmp_path / "base", "mixtral", "clm", output_router_logits=True, router_aux_loss_coef=1.0)
    run("clm", base, f"{plain.STEPS} --max_steps 1 --validation_split_percentage 0").ok()
    ids = [token for text in plain.TEXTS for token in [*zoo.tokenizer("mixtral").encode(text), 0]]
    blocks = [{"input_ids": block, "labels": block} for block in torch.tensor(ids).split(plain.BLOCK)]
    assert len(blocks) <= 8 and len(ids) % plain.BLOCK
    expected = plain.load(base, "clm")(**PadCollator(0)(blocks)).loss.item()
    assert results(tmp_path / "out")["train_loss"] == pytest.approx(expected, abs=1e-5)


class OwnHead(torch.nn.Module):
    """It has batch norm, and skips BERT's pooler."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.norm, self.out = (
            backbone,
            torch.nn.BatchNorm1d(16, momentum=0.9),
            torch.nn.Linear(16, 2),
        )

    def forward(self, input_ids, attention_mask, labels):
        logits = self.out(self.norm(self.backbone(input_ids, attention_mask).last_hidden_state[:, 0]))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def train_own_head(folder, base):
    from utils_common import TrainingArguments, models
    from utils_common.flags import ModelArguments

    args, flags = TrainingArguments(folder, max_steps=3, do_train=True), ModelArguments(str(base))
    model = OwnHead(
        models.load_model(
            transformers.AutoModel, models.load_config(flags), flags, args, models.load_tokenizer(flags)
        )
    )
    trainer = Trainer(model, args, PadCollator(0), tiny.rows(48))
    trainer.train()
    trainer.save_model()
    return trainer.evaluate(tiny.rows(48))["eval_loss"]


def test_a_head_of_your_own_is_scored_with_the_buffers_that_are_saved(models, tmp_path):
    import safetensors.torch

    scores = spawn(2, train_own_head, tmp_path, models / "bert").ok().values
    model = OwnHead(tiny.bert(transformers.BertModel)).eval()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    expected = sum(model(**PadCollator(0)([row]))["loss"].item() for row in tiny.rows(48)) / 48
    assert scores == pytest.approx([expected] * 2, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("roberta", 128), ("xlm-roberta", 128), ("mpnet", 128), ("longformer", 128), ("bert", 130)],
)
def test_the_position_limit_is_the_longest_row_that_runs(kind, limit):
    config = zoo.config(kind, pad_token_id=1)
    model = transformers.AutoModel.from_config(config)
    assert anatomy.position_limit(config) == limit
    model(torch.full((1, limit), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 7))


def test_the_scripts_keep_to_that_limit(run, tmp_path):
    base, texts = zoo.save(tmp_path / "a", "roberta", "glue"), ["a real joy " * 90] * 2
    assert (
        "lowered from 512 to 129" in run("glue", base, "--do_eval --max_seq_length 512", texts=texts).ok().log
    )
    base = zoo.save(tmp_path / "b", "roberta", "clm", is_decoder=True)
    run("clm", base, "--do_eval --block_size 130", texts=texts).refused("limit of 129")


def test_gradient_checkpointing_with_unused_weights(run, tmp_path):
    base = zoo.save(tmp_path / "base", "big_bird", "glue")
    check_against_plain_loop(run, base, "glue", "--gradient_checkpointing")


def test_gradient_checkpointing_beside_an_unused_vision_tower(run, tmp_path):
    vision = tiny.SIZE | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=zoo.config("gemma3_text").to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    zoo.HEADS["clm"].from_config(config).save_pretrained(tmp_path / "base")
    zoo.tokenizer("gemma3_text").save_pretrained(tmp_path / "base")
    check_against_plain_loop(run, tmp_path / "base", "clm", "--gradient_checkpointing")


@pytest.mark.parametrize("kind", ["albert", "mpnet", "xlnet"])
def test_a_model_with_no_gradient_checkpointing_says_so(run, tmp_path, kind):
    job = run("glue", zoo.save(tmp_path / "base", kind, "glue"), f"{plain.STEPS} --gradient_checkpointing")
    job.refused("has no gradient checkpointing")


def test_scores_cannot_be_smoothed(run, models, tmp_path):
    (tmp_path / "scores.csv").write_text("text,score\na,0.5\nb,1.5\n")
    flags = f"{plain.STEPS} --train_file {tmp_path}/scores.csv --do_regression --label_smoothing_factor 0.1"
    script("glue", f"--model_name_or_path {models}/bert {flags}").refused(
        "--label_smoothing_factor is for classes"
    )


def test_with_longrope_a_long_row_leaves_the_others_alone(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 16.0, **factors}
    base = chats.save(tmp_path / "m", rope_parameters=rope, initializer_range=0.5)
    rows = [{"messages": chats.talk("the sea " * words, "It is calm.")} for words in (1, 2, 3, 20)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = (
        f"--model_name_or_path {base} --do_eval --validation_file {tmp_path}/a.jsonl --predict_with_generate"
    )
    for size in (1, 8):
        own = f"--per_device_eval_batch_size {size} --output_dir {tmp_path}/{size}"
        script("clm", f"{command} --max_new_tokens 4 {own}").ok()
    assert results(tmp_path / "8") == pytest.approx(results(tmp_path / "1"), rel=1e-5)
    assert lines(tmp_path / "8/eval_predictions.jsonl") == lines(tmp_path / "1/eval_predictions.jsonl")


def test_a_classifier_whose_forward_does_not_name_its_labels(tmp_path):
    text = {
        name: zoo.SMALL[name]
        for name in ("hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
    }
    text |= {"vocab_size": 400, "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    text["layer_types"] = ["full_attention"] * 2
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, id2label={0: "negative", 1: "positive"}
    )
    transformers.Qwen3_5ForSequenceClassification(config).save_pretrained(base := tmp_path / "m")
    zoo.tokenizer("qwen2").save_pretrained(base)
    data = plain.write_data(tmp_path / "a.jsonl", "glue")
    script(
        "glue", f"--model_name_or_path {base} {data} {plain.STEPS} --do_eval --output_dir {tmp_path}/o"
    ).ok()
    expected = plain.loss(plain.load(tmp_path / "o", "glue"), base, "glue").item()
    assert results(tmp_path / "o")["eval_loss"] == pytest.approx(expected, abs=1e-4)
