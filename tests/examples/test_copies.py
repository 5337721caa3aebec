"""The edits that people make to a copied script."""

import json
import re

import pytest
import torch
import transformers

from tests.helpers.launch import ROOT, edited, read, results, script, slow, weight_gap

pytestmark = pytest.mark.cpu
ONE_STEP = "--do_train --max_steps 1 --optim sgd --learning_rate 1 --max_grad_norm 0"
TEXTS = ["a real joy", "the worst soup I have tried", "superb", "it was awful and cold", "five stars"]
WEIGHTS = [0.7, 2, 0, 1.5, 0.25]


def edit_from_the_docs(task, path, section="Weigh each row"):
    """Each hunk of a section's diff for this script is made to a copy of it."""
    page = (ROOT / "docs/extending.md").read_text().partition(f"## {section}")[2]
    diff = re.search(rf"```diff\n--- run_{task}.py\n(.*?)```", page, re.DOTALL)[1]
    pairs = [
        "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != other).rstrip()
        for hunk in diff.split("@@\n")
        for other in "+-"
    ]
    return edited(task, path, *pairs)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"--train_file {path} --validation_file {path}"


def test_a_weight_goes_from_a_column_to_the_loss(models, tmp_path):
    lines = [f"{text},{n % 2},{weight}" for n, (text, weight) in enumerate(zip(TEXTS, WEIGHTS, strict=True))]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label,Weight", *lines]))
    copy = edit_from_the_docs("glue", tmp_path / "mine.py")
    command = f"--model_name_or_path {models}/unnamed --train_file {tmp_path}/rows.csv {ONE_STEP}"
    script(copy, f"{command} --per_device_train_batch_size 3 --output_dir {tmp_path}/out", 2).ok()

    model = transformers.AutoModelForSequenceClassification.from_pretrained(models / "unnamed")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "unnamed")
    for n, (text, weight) in enumerate(zip(TEXTS, WEIGHTS, strict=True)):
        loss = model(**tokenizer(text, return_tensors="pt"), labels=torch.tensor([n % 2])).loss
        (loss * weight / len(TEXTS)).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(tmp_path / "plain")
    assert weight_gap(tmp_path / "out", tmp_path / "plain") < 1e-5


@pytest.mark.parametrize("extra", ["", "--streaming", "--label_smoothing_factor 0.1"])
def test_a_documents_weight_reaches_its_tokens(models, tmp_path, extra):
    rows = [{"text": text, "weight": weight} for text, weight in zip(TEXTS, WEIGHTS, strict=True)]
    command = f"--model_name_or_path {models}/gpt2 {write_rows(tmp_path / 'rows.jsonl', rows)} {extra}"
    copy = edit_from_the_docs("clm", tmp_path / "mine.py")
    once = "--per_device_train_batch_size 1 --do_eval"
    script(copy, f"{command} {ONE_STEP} {once} --output_dir {tmp_path}/out").ok()

    model = transformers.AutoModelForCausalLM.from_pretrained(models / "gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "gpt2")
    documents = [[*tokenizer(text)["input_ids"], 0] for text in TEXTS]
    ids = torch.tensor(sum(documents, []))
    weights = torch.tensor([w for tokens, w in zip(documents, WEIGHTS, strict=True) for _ in tokens])[1:]

    def losses(smoothing=0.0):
        logits = model(ids[None]).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none", label_smoothing=smoothing)

    (losses(0.1 if "smoothing" in extra else 0.0) * weights).mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(tmp_path / "plain")
    assert weight_gap(tmp_path / "out", tmp_path / "plain") < 1e-5
    scores = results(tmp_path / "out")
    assert scores["eval_loss"] == pytest.approx((losses() * weights).mean().item(), rel=1e-4)
    assert scores["perplexity"] == pytest.approx(losses().mean().exp().item(), rel=1e-4)


def test_a_questions_weight_reaches_its_windows(flags, tmp_path):
    rows = [{"question": "what", "context": " ".join(TEXTS * 4), "answer": "soup", "weight": 0.25}]
    command = f"{flags('qa')} {write_rows(tmp_path / 'rows.jsonl', rows)} --do_eval"
    command += f" --allow_random_head --output_dir {tmp_path}"
    script(edit_from_the_docs("qa", tmp_path / "mine.py"), f"{command}/light").ok()
    script("qa", f"{command}/plain").ok()
    assert results(tmp_path / "light")["eval_loss"] == pytest.approx(
        results(tmp_path / "plain")["eval_loss"] / 4
    )


@pytest.mark.parametrize(("task", "column"), [("glue", "text"), ("qa", "question"), ("clm", "text")])
def test_a_title_is_joined_to_the_text(flags, models, tmp_path, task, column):
    fixed = {"label": 1, "context": "the worst soup", "answer": "soup"}
    fixed = {name: fixed[name] for name in {"glue": ["label"], "qa": ["context", "answer"], "clm": []}[task]}
    apart = [{column: text, "Title": "cold " * n, **fixed} for n, text in enumerate(TEXTS)]
    del apart[0]["Title"]  # a row of JSON may lack a field
    joined = [{column: "cold " * n + text, **fixed} for n, text in enumerate(TEXTS)]
    first_line = {"glue": "    texts = [", "qa": "    pairs = ", "clm": "    encoded = "}[task]
    join = f"    batch[{column!r}] = [(a or '') + b for a, b in zip(batch['title'], batch[{column!r}])]\n"
    copy = edited(task, tmp_path / "mine.py", first_line, join + first_line)
    command = f"{flags(task, models / 'unnamed' if task == 'glue' else None)} --do_eval --allow_random_head"
    script(copy, f"{command} {write_rows(tmp_path / 'a.jsonl', apart)} --output_dir {tmp_path}/apart").ok()
    command += f" {write_rows(tmp_path / 'b.jsonl', joined)} --output_dir {tmp_path}/joined"
    script(task, command).ok()
    assert results(tmp_path / "apart") == results(tmp_path / "joined")
    script(copy, command).refused("tokenize asks for the column 'title'", column)


def test_a_question_has_its_articles_title_and_a_moved_answer_is_noticed(flags, tmp_path):
    article = {
        "title": "soup",
        "paragraphs": [{"context": "the worst soup", "qas": [{"question": "what", "answer": "worst"}]}],
    }
    join = (
        "    batch['context'] = [f'{a}: {b}' for a, b in zip(batch['title'], batch['context'])]\n    pairs = "
    )
    command = f"{flags('qa')} {write_rows(tmp_path / 'a.jsonl', [article])} --do_eval"
    command += f" --allow_random_head --output_dir {tmp_path}"
    script(edited("qa", tmp_path / "mine.py", "    pairs = ", join), command).refused("`answer_starts`")


@pytest.mark.parametrize(
    ("task", "old", "new"),
    [
        ("glue", "losses.sum()", "3 * losses.sum()"),
        slow("qa", "losses.sum()", "3 * losses.sum()"),
        ("clm", "return self.next_token_loss(", "return 3 * self.next_token_loss("),
        slow(
            "clm",
            "self.next_token_loss(model, inputs, weights=None)",
            "3 * model(inputs['input_ids'], labels=inputs['labels']).loss",
        ),
    ],
)
def test_an_edited_loss_counts_in_evaluation(flags, tmp_path, task, old, new):
    command = f"{flags(task)} --do_train --learning_rate 0 --max_steps 1 --do_eval --output_dir {tmp_path}"
    script(edited(task, tmp_path / "mine.py", old, new), f"{command}/mine", 2).ok()
    script(task, f"{command}/plain", 2).ok()
    plain = results(tmp_path / "plain")
    tripled = {name: 3 * plain[name] for name in ("train_loss", "eval_loss")}
    assert results(tmp_path / "mine") == pytest.approx(plain | tripled, rel=1e-5)


def test_a_users_own_flag_may_be_a_fraction(flags, tmp_path):
    own = "import dataclasses, utils_glue\n@dataclasses.dataclass\n"
    own += "class Mine(utils_glue.GlueDataArguments): max_noise: float = 1\n"
    copy = edited(
        "glue", tmp_path / "mine.py", "def main(", f"{own}def main(", "flags(__doc__)", "flags(__doc__, Mine)"
    )
    script(copy, f"{flags('glue')} --do_train --max_steps 1 --max_noise 0.2 --output_dir {tmp_path}").ok()
    assert read(tmp_path / "run_settings.json")["max_noise"] == 0.2


@pytest.mark.parametrize(
    ("task", "old", "new", "words"),
    [
        ("glue", "**options", "compute_loss_func=print, **options", "does not call compute_loss_func"),
        ("clm", "**options", "compute_loss_func=print, **options", "does not call compute_loss_func"),
        (
            "qa",
            'batch["context"], return',
            '["a title: " + c for c in batch["context"]], return',
            "longer text",
        ),
        (
            "clm",
            "    return tokenize_pieces",
            "    encoded['labels'] = []\n    return tokenize_pieces",
            "weight of 0",
        ),
    ],
)
def test_an_edit_that_would_not_do_what_it_says_is_refused(flags, tmp_path, task, old, new, words):
    copy = edited(task, tmp_path / "mine.py", old, new)
    script(copy, f"{flags(task)} {ONE_STEP} --output_dir {tmp_path}/out").refused(words)


def test_perplexity_is_the_trained_models_when_the_loss_also_runs_another(flags, tmp_path):
    other = (
        "self.next_token_loss(model, inputs) - self.next_token_loss(type(model)(model.config).eval(), inputs)"
    )
    copy = edited("clm", tmp_path / "mine.py", "self.next_token_loss(model, inputs, weights=None)", other)
    for name, program in {"mine": copy, "plain": "clm"}.items():
        script(program, f"{flags('clm')} --do_eval --output_dir {tmp_path}/{name}").ok()
    assert results(tmp_path / "mine")["perplexity"] == results(tmp_path / "plain")["perplexity"]


@pytest.mark.parametrize("task", ["glue", "clm"])
def test_dividing_by_the_weights_gives_one_model(flags, tmp_path, task):
    rows = [{"text": text * 3, "label": n % 2, "weight": WEIGHTS[n]} for n, text in enumerate(TEXTS)]
    copy = edit_from_the_docs(task, tmp_path / "mine.py")
    by_weight = (
        "    def count_targets(self, inputs):\n        return inputs['weight'].sum()\n\n    def compute_loss"
    )
    edited(copy, copy, "    def compute_loss", by_weight)
    command = f"{flags(task)} {write_rows(tmp_path / 'a.jsonl', rows)} {ONE_STEP} --do_eval"
    for ranks, size in ((1, 6), (2, 1)):
        split = f"--per_device_train_batch_size {size} --gradient_accumulation_steps {6 // ranks // size}"
        script(
            copy,
            f"{command} {split} --per_device_eval_batch_size {size} --output_dir {tmp_path}/{ranks}",
            ranks,
        ).ok()
    assert weight_gap(tmp_path / "1", tmp_path / "2") < 1e-5
    assert results(tmp_path / "1")["eval_loss"] == pytest.approx(
        results(tmp_path / "2")["eval_loss"], rel=1e-4
    )


def test_a_stream_has_a_column_that_only_its_first_row_has(flags, tmp_path):
    rows = [{"text": "soup", "title": "a"}, *[{"text": "cold " * 4000}] * 4]
    copy = edited("clm", tmp_path / "mine.py", "    encoded = ", "    batch['title']\n    encoded = ")
    command = f"{flags('clm')} {write_rows(tmp_path / 'a.jsonl', rows)} --streaming --do_eval"
    script(copy, f"{command} --output_dir {tmp_path}/out").ok()
    assert results(tmp_path / "out")["eval_samples"] == 5
