"""Edits that look harmless do what they say, or are refused with the cause."""

import json

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.examples.test_copies import ONE_STEP, TEXTS, WEIGHTS, edit_from_the_docs, write_rows
from tests.helpers import chats
from tests.helpers.launch import ROOT, edited, lines, results, script, slow, weight_gap
from utils_common.training.probes import sample_of

pytestmark = pytest.mark.cpu
LOSS = "        loss = losses.sum() / self.divisor(inputs)"


def test_an_edit_that_keeps_a_documents_end_gets_the_whole_document(flags, models, tmp_path):
    end = "the worst soup I have tried was cold"
    command = f"{flags('glue', models / 'unnamed')} --do_eval --max_seq_length 8 --output_dir {tmp_path}"
    long = write_rows(tmp_path / "long.jsonl", [{"text": "superb " * 1500 + end, "label": 0}])
    script(edit_from_the_docs("glue", tmp_path / "mine.py", "Keep a document"), f"{command}/mine {long}").ok()
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "unnamed")
    ids = tokenizer(end)["input_ids"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models / "unnamed")
    expected = model(torch.tensor([ids[:1] + ids[-7:]]), labels=torch.tensor([0])).loss.item()
    assert results(tmp_path / "mine")["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "source", ["glue", ROOT / "tests/released/0.2.0/programs/run_glue.py"], ids=["new", "old"]
)
def test_the_plain_glue_trainer_uses_the_class_weights(flags, tmp_path, source):
    command = f"{flags('glue')} {ONE_STEP} --class_weights 1,9 --output_dir {tmp_path}"
    script(edited(source, tmp_path / "mine.py", "= MyTrainer(", "= GlueTrainer("), f"{command}/mine").ok()
    script(ROOT / "tests/released/0.2.0/programs/run_glue.py", f"{command}/plain").ok()
    assert weight_gap(tmp_path / "mine", tmp_path / "plain") < 1e-6


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (' * inputs.get("row_weight", 1)', "", "leaves out inputs['row_weight']"),
        (LOSS, "        loss = nn.functional.cross_entropy(outputs.logits, inputs['labels'])", "leaves out"),
        (
            "    trainer = MyTrainer(",
            "    from utils_common import Trainer\n    trainer = Trainer(",
            "GlueTrainer",
        ),
    ],
)
def test_weights_that_would_not_reach_the_loss_are_refused(flags, tmp_path, old, new, words):
    command = f"{flags('glue')} {ONE_STEP} --class_weights 1,9 --output_dir {tmp_path}/out"
    script(edited("glue", tmp_path / "mine.py", old, new), command).refused(words)


COUPLED = {
    "the spread of the logits": ("glue", LOSS, f"{LOSS} + outputs.logits.var(dim=0, correction=0).sum()"),
    "torch's class weights": (
        "glue",
        LOSS,
        "        loss = nn.functional.cross_entropy(outputs.logits, inputs['labels'], "
        "losses.new_tensor([1, 9]))",
    ),
    "the hardest rows": ("glue", LOSS, "        loss = losses.topk(min(4, len(losses))).values.mean()"),
    "a sum, and no mean": ("qa", LOSS, "        loss = losses.sum()"),
    "the square of a mean": ("clm", "weights=None)", "weights=None) ** 2"),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_rows_is_refused_where_a_step_is_split(flags, tmp_path, name):
    task, *edit = COUPLED[name]
    command = f"{flags(task)} {ONE_STEP} --gradient_accumulation_steps 2 --output_dir {tmp_path}/out"
    script(edited(task, tmp_path / "mine.py", *edit), command).refused("loss_is_plain_mean = False")


def test_a_loss_that_couples_rows_gets_a_step_that_is_one_batch_whole(flags, tmp_path):
    mine = edited("glue", tmp_path / "mine.py", *COUPLED["the spread of the logits"][1:])
    honest = edited(mine, tmp_path / "honest.py", "plain_mean = True", "plain_mean = False")
    command = f"{flags('glue')} {ONE_STEP} --per_device_train_batch_size 128 --output_dir {tmp_path}"
    assert "no plain mean" in script(mine, f"{command}/mine").ok().log
    script(honest, f"{command}/honest").ok()
    assert weight_gap(tmp_path / "mine", tmp_path / "honest") == 0


def test_a_random_loss_is_not_taken_for_one_that_couples_rows(flags, tmp_path):
    mine = edited("glue", tmp_path / "mine.py", "losses.sum()", "nn.functional.dropout(losses).sum()")
    script(mine, f"{flags('glue')} {ONE_STEP} --output_dir {tmp_path}/out", 2).ok()


@pytest.mark.parametrize("texts", [["the worst soup"] * 2, ["the worst soup", "it was cold and awful"]])
def test_as_many_tags_as_tokens_are_not_padded(flags, tmp_path, texts):
    rows = [{"text": texts[0], "labels": list("abc")}, {"text": texts[1], "labels": list("de")}]
    command = f"{flags('glue')} {write_rows(tmp_path / 'a.jsonl', rows)} {ONE_STEP} --class_weights balanced"
    command += f" --per_device_train_batch_size 1 --output_dir {tmp_path}"
    script("glue", f"{command}/padded --pad_to_max_length").ok()
    script("glue", f"{command}/plain").ok()
    assert weight_gap(tmp_path / "padded", tmp_path / "plain") < 1e-5


def test_a_users_column_for_each_token_is_padded_with_the_tokens(flags, tmp_path):
    mine = edited(
        "glue",
        tmp_path / "mine.py",
        "    return features",
        "    features['ones'] = [[1.0] * len(ids) for ids in features['input_ids']]\n    return features",
        "extra_columns = ()",
        "extra_columns = ('ones',)",
        LOSS,
        f"        assert inputs['ones'].equal(inputs['attention_mask'].float())\n{LOSS}",
    )
    log = script(mine, f"{flags('glue')} {ONE_STEP} --pad_to_max_length --output_dir {tmp_path}/out").ok().log
    assert "after all" not in log


@pytest.mark.parametrize("extra", ["", slow("--streaming")])
def test_the_docs_row_weight_works_on_conversations(tmp_path, extra):
    rows = [
        {"messages": chats.talk("say", text), "weight": w} for text, w in zip(TEXTS, WEIGHTS, strict=True)
    ]
    base, mine = chats.save(tmp_path / "base"), edit_from_the_docs("clm", tmp_path / "mine.py")
    command = f"--model_name_or_path {base} {ONE_STEP} {extra} --output_dir {tmp_path}"
    script(mine, f"{command}/out {write_rows(tmp_path / 'a.jsonl', rows)}", 2).ok()

    model, tokenizer, targets = transformers.AutoModelForCausalLM.from_pretrained(base), chats.tokenizer(), 0
    for row in rows:
        asked = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["messages"][1]["content"] + "<eot>", add_special_tokens=False)
        logits = model(torch.tensor([asked + answer])).logits[0, len(asked) - 1 : -1]
        (row["weight"] * cross_entropy(logits, torch.tensor(answer), reduction="sum")).backward()
        targets += len(answer)
    torch.optim.SGD(model.parameters(), lr=1 / targets).step()
    model.save_pretrained(tmp_path / "plain")
    assert weight_gap(tmp_path / "out", tmp_path / "plain") < 1e-5

    del rows[3]["weight"]
    script(mine, f"{command}/bad {write_rows(tmp_path / 'b.jsonl', rows)}").refused(
        "'weight'", "conversation 4"
    )


def test_the_metric_flag_works_whatever_compute_metrics_returns(flags, models, tmp_path):
    mine = edited("glue", tmp_path / "mine.py", "task.score(result)", "{'mine': 1.0}")
    command = f"{flags('glue', models / 'sentiment')} --do_eval --metric {ROOT}/examples/error_rate.py"
    script(mine, f"{command} --output_dir {tmp_path}/out").ok()
    wrong = [row["label"] != row["prediction"] for row in lines(tmp_path / "out/eval_predictions.jsonl")]
    assert results(tmp_path / "out")["eval_error_rate"] == pytest.approx(sum(wrong) / len(wrong))


def test_a_penalty_on_the_weights_goes_with_rows_of_weight_0(flags, tmp_path):
    rows = [
        {"text": text, "label": n % 2, "w": WEIGHTS[n]} for n, text in enumerate(TEXTS)
    ]  # the shortest has 0
    mine = edited(
        "glue", tmp_path / "mine.py", LOSS, f"{LOSS} + sum(one.square().sum() for one in model.parameters())"
    )
    command = f"{flags('glue')} {write_rows(tmp_path / 'a.jsonl', rows)} {ONE_STEP} --weight_column_name w"
    script(mine, f"{command} --gradient_accumulation_steps 2 --output_dir {tmp_path}/out").ok()


def test_features_that_change_after_the_trainer_is_made_are_refused(flags, tmp_path):
    late = "    features['train'] = features['train'].select(range(16))\n    task.run("
    script(
        edited("glue", tmp_path / "mine.py", "    task.run(", late),
        f"{flags('glue')} {ONE_STEP} --output_dir {tmp_path}/out",
    ).refused("have changed since")


@pytest.mark.parametrize(("last_start", "taken"), [(9, [61, 65]), (0, [61, 65, 200])])
def test_the_loss_is_tried_on_short_windows_with_an_answer_and_without(last_start, taken):
    pairs = (384, 3), (61, 5), (65, 7), (200, last_start)
    windows = [{"input_ids": [7] * length, "start_positions": start} for length, start in pairs]
    assert [len(row["input_ids"]) for row in sample_of(windows, ["start_positions"], may_cut=False)] == taken


def test_a_loss_that_weighs_windows_by_their_answers_is_refused(models, tmp_path):
    rows = [{"question": "what", "context": "a real joy " * size, "answers": []} for size in (1, 2, 3)]
    rows += [
        {"question": "what", "context": "a real joy " * 4, "answers": ["joy"]},
        rows[2] | {"context": "a " * 30},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    weighed = "        w = 0.2 + (inputs['start_positions'] > 0)\n        losses = losses * w / w.mean()\n"
    command = (
        f"--model_name_or_path {models}/bert --train_file {tmp_path}/a.jsonl --version_2_with_negative "
        f"{ONE_STEP} --gradient_accumulation_steps 2 --output_dir {tmp_path}/out"
    )
    script(edited("qa", tmp_path / "mine.py", LOSS, weighed + LOSS), command).refused("loss_is_plain_mean")
