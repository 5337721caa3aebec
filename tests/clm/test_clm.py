"""Documents, packing, scoring windows and the sliced head."""

import math
import random

import numpy as np
import pytest
import torch
import transformers

from examples import run_clm
from tests.helpers import tiny
from tests.helpers.launch import INPUTS, SAMPLES, read, results, script, slow, spawn
from utils_clm import head as sliced
from utils_clm.corpus import PIECE_CHARACTERS, Corpus
from utils_clm.packing import pack
from utils_common import UserError
from utils_common.data.csv_files import Layout
from utils_common.data.sources import file_source
from utils_common.data.text_files import BadRows

DEV = SAMPLES / "logbook_dev.txt"


@pytest.fixture
def run(models, tmp_path):
    def launch(extra, ranks=1):
        return script(
            "clm",
            f"--model_name_or_path {models}/gpt2 --overwrite_output_dir --output_dir {tmp_path}/out {extra}",
            ranks,
        )

    return launch


def plain_scores(ids, size, stride):
    """For each scored position, its loss and whether the guess was right: one window at a time."""
    model, scores = tiny.gpt2().eval(), {}
    for start in range(0, len(ids), stride):
        window = ids[start : start + size]
        log_shares = model(torch.tensor([window])).logits[0].double().log_softmax(-1)
        for place in range(1, len(window)):
            shares = log_shares[place - 1]
            scores.setdefault(
                start + place, (-shares[window[place]].item(), shares.argmax().item() == window[place])
            )
    return scores


@pytest.mark.parametrize(
    ("stride", "extra"), [(48, ""), (20, "--eval_stride 20"), (20, "--eval_stride 20 --streaming")]
)
def test_scores_equal_a_plain_loop(run, tmp_path, stride, extra):
    tokenizer = tiny.byte_level()
    ids = tokenizer(DEV.read_text())["input_ids"]
    plain = plain_scores(ids, 48, stride)
    nats = sum(loss for loss, _ in plain.values())
    run(f"--do_eval --validation_file {DEV} --block_size 48 {extra}", ranks=2).ok()
    metrics = results(tmp_path / "out")
    assert metrics["eval_tokens"] == len(plain) == len(ids) - (1 if extra else math.ceil(len(ids) / 48))
    assert metrics["eval_samples"] == 15
    assert metrics["eval_loss"] == pytest.approx(nats / len(plain), abs=1e-5)
    assert metrics["perplexity"] == metrics["eval_perplexity"] == math.exp(metrics["eval_loss"])
    assert metrics["eval_accuracy"] == sum(right for _, right in plain.values()) / len(plain)
    scored_bytes = sum(len(tokenizer.decode(ids[place]).encode()) for place in plain)
    assert metrics["eval_bits_per_byte"] == pytest.approx(nats / math.log(2) / scored_bytes, abs=1e-5)


def test_each_row_of_a_table_is_a_document(run, tmp_path):
    tokenizer, path = tiny.byte_level(), INPUTS / "clm/documents.jsonl"
    documents = [
        row.text("text", may_be_blank=True) for row in file_source(path, Layout()).rows((), BadRows())
    ]
    ids = [
        token
        for text in documents
        if text
        for token in [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    ]
    plain = [loss for loss, _ in plain_scores(ids, 128, 128).values()]
    for extra in ("", "--streaming", "--preprocessing_num_workers 2 --overwrite_cache"):
        run(f"--do_eval --validation_file {path} {extra}").ok()
        assert results(tmp_path / "out")["eval_tokens"] == len(plain)
        assert results(tmp_path / "out")["eval_loss"] == pytest.approx(np.mean(plain), abs=1e-5)


def test_a_long_document_is_cut_at_line_ends_and_gets_its_special_tokens_once(tmp_path):
    text = "The sea is calm, é.\n" * 8000 + "no end " * 20_000 + "x" * 70_000
    (tmp_path / "long.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    pieces = list(Corpus(file_source(tmp_path / "long.txt", Layout()), None, True, False).pieces())
    assert "".join(piece.text for piece in pieces) == text
    assert max(len(piece.text) for piece in pieces) <= PIECE_CHARACTERS
    assert all(piece.text.endswith("\n") for piece in pieces if "\n" in piece.text)
    assert sum(piece.rows for piece in pieces) == 8001

    tokenizer = tiny.byte_level(with_bos=True)
    batch = {name: [getattr(piece, name) for piece in pieces] for name in pieces[0]._fields}
    tokens = run_clm.tokenize(batch, tokenizer, rows_are_documents=True)
    assert tokenizer.decode(np.concatenate(tokens["ids"])) == f"<s>{text}<end>"
    assert np.concatenate(tokens["bytes"]).sum() == len(text.encode())


def test_packing_loses_no_token_and_scores_each_once():
    chance = random.Random(0)
    for _ in range(300):
        count, size = chance.randrange(1, 60), chance.randrange(2, 12)
        stride = chance.randrange(1, size + 1)
        parts = np.split(np.arange(count), sorted(chance.choices(range(count + 1), k=4)))
        windows = list(
            pack(({"ids": part, "bytes": part * 0 + 1, "rows": 1} for part in parts), size, stride)
        )
        assert [window["input_ids"].tolist() for window in windows] == [
            list(range(count))[n * stride : n * stride + size] for n in range(len(windows))
        ]
        scored = [token for window in windows for token in window["labels"][1:] if token >= 0]
        assert scored == [token for token in range(1, count) if stride < size or token % size]
        assert sum(window["bytes"] for window in windows) == len(scored)
        assert sum(window["rows"] for window in windows) == 5


@pytest.mark.parametrize("extra", ["", slow("--streaming")])
@pytest.mark.cpu
def test_the_held_out_part_is_contiguous_and_never_trained_on(run, tmp_path, extra):
    lines = (SAMPLES / "logbook_train.txt").read_text().splitlines(keepends=True)
    (tmp_path / "held.txt").write_text("".join(lines[:6]))
    (tmp_path / "rest.txt").write_text("".join(lines[6:]))
    common = f"--do_train --do_eval --max_steps 9 --block_size 128 {extra}"  # more than one pass
    run(f"{common} --train_file {SAMPLES}/logbook_train.txt --validation_split_percentage 10", ranks=2).ok()
    split_by_flag = results(tmp_path / "out")
    run(f"{common} --train_file {tmp_path}/rest.txt --validation_file {tmp_path}/held.txt", ranks=2).ok()
    assert results(tmp_path / "out") == split_by_flag


@pytest.mark.cpu
def test_line_breaks_can_be_dropped(run, tmp_path):
    (tmp_path / "flat.txt").write_text(DEV.read_text().replace("\n", " "))
    run(f"--do_eval --validation_file {tmp_path}/flat.txt").ok()
    flat = results(tmp_path / "out")["eval_loss"]
    run(f"--do_eval --validation_file {DEV} --keep_linebreaks False").ok()
    assert results(tmp_path / "out")["eval_loss"] == flat


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("--block_size 129", "limit of 128"),
        ("--block_size 16 --eval_stride 17", "--eval_stride"),
        (f"--do_train --train_file {DEV} --streaming", "--max_steps"),
        (f"--validation_file {INPUTS}/qa/rows.csv", "--text_column_name"),
        ("--config_overrides n_layer=1", "from scratch"),
        ("--do_predict", "--test_file"),
    ],
)
def test_refusals(run, extra, words):
    run(f"--do_eval --validation_file {DEV} {extra}").refused(words)


def test_training_from_scratch(models, tmp_path):
    overrides = (
        "hidden_size=16,num_hidden_layers=1,num_attention_heads=2,num_key_value_heads=2,intermediate_size=32"
    )
    command = (
        f"--model_type llama --config_overrides {overrides} --tokenizer_name {models}/gpt2 "
        f"--train_file {DEV} --block_size 32"
    )
    script(
        "clm",
        f"{command} --do_train --do_eval --max_steps 20 --learning_rate 0.02 --output_dir {tmp_path}",
        2,
    ).ok()
    assert [read(tmp_path / "config.json")[key] for key in ("hidden_size", "head_dim", "vocab_size")] == [
        16,
        8,
        400,
    ]
    assert results(tmp_path)["perplexity"] < 100  # of 400 tokens


@pytest.fixture(params=["in blocks", "at once"])
def either_way(request, monkeypatch):
    """The head's way on a CPU, and that on a GPU."""
    monkeypatch.setattr(sliced, "GPU_POSITIONS", 4)
    monkeypatch.setattr(sliced.devices, "is_cpu", lambda _: request.param == "in blocks")


def test_the_sliced_loss_has_the_plain_gradient(monkeypatch, either_way):
    monkeypatch.setattr(sliced, "CPU_POSITIONS", 2)
    monkeypatch.setattr(sliced, "CPU_VOCABULARY", 3)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((11, 5), (7, 5), (7,))]
    targets = torch.tensor([1, 6, -100, 0, 2, 2, -100, 5, 3, 4, -100])
    plain = torch.nn.functional.cross_entropy(torch.nn.functional.linear(*inputs), targets, reduction="sum")
    loss = sliced.SummedLoss.apply(*inputs, targets.clamp(min=0), (targets != -100).float())
    torch.testing.assert_close(loss, plain)
    for is_kept in True, True, False:  # a loss may take its gradient several times
        found, expected = (
            torch.autograd.grad(one / 3, inputs, retain_graph=is_kept) for one in (loss, plain)
        )
        torch.testing.assert_close(found, expected)


def test_weights_of_the_tokens_may_be_trained(either_way):
    torch.manual_seed(0)
    hidden, weight, shares = torch.randn(6, 5), torch.randn(7, 5), torch.rand(6, requires_grad=True)
    losses = torch.nn.functional.cross_entropy(hidden @ weight.T, torch.arange(6), reduction="none")
    (sliced.SummedLoss.apply(hidden, weight, None, torch.arange(6), shares) / 3).backward()
    torch.testing.assert_close(shares.grad, losses / 3)


@pytest.mark.parametrize("target", [5000, -1])
def test_a_target_outside_the_vocabulary_is_an_error(either_way, target):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        sliced.SummedLoss.apply(
            torch.ones(1, 5), torch.ones(7, 5), None, torch.tensor([target]), torch.ones(1)
        )


def test_a_second_derivative_of_the_sliced_loss_is_refused():
    hidden = torch.randn(6, 5, requires_grad=True)
    loss = sliced.SummedLoss.apply(hidden, torch.randn(7, 5), None, torch.arange(6), torch.ones(6))
    with pytest.raises(UserError, match="create_graph"):
        torch.autograd.grad(loss, hidden, create_graph=True)


def test_sliced_scores_equal_those_of_full_logits(monkeypatch, either_way):
    monkeypatch.setattr(sliced, "CPU_POSITIONS", 4)
    monkeypatch.setattr(sliced, "CPU_VOCABULARY", 3)
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(5, 37).requires_grad_(False), 30 * torch.randn(2, 3, 5)
    head.bias[:3] = -torch.inf
    targets = torch.tensor([[3, 9, 10], [36, -100, 21]])
    losses = torch.nn.functional.cross_entropy(head(hidden).transpose(1, 2), targets, reduction="none")
    expected = torch.stack([losses, head(hidden).argmax(-1) * (targets != -100)], dim=-1)
    scored = sliced.Targets.of(torch.nn.functional.pad(targets, (1, 0)), hidden.device)
    scores = sliced.scores_in_slices(
        torch.nn.functional.pad(hidden, (0, 0, 0, 1)), head.weight, head.bias, scored
    )
    torch.testing.assert_close(scores, torch.nn.functional.pad(expected, (0, 0, 0, 1)))


def score_and_step(folder, kind, settings):
    from utils_clm import ClmTrainer

    torch.manual_seed(0)
    sizes = tiny.SIZE | {"vocab_size": 300, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(
        kind, bos_token_id=0, eos_token_id=0, pad_token_id=0, **sizes, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    row = tiny.rows(1, language_model=True)[0]
    own = model(torch.tensor([row["labels"]]), labels=torch.tensor([row["labels"]])).loss.item()
    data = [row | {"bytes": 1, "rows": 1}]
    trainer = tiny.trainer(folder, model, ClmTrainer, {"train_dataset": data}, max_steps=1)
    return trainer.slices_head, own, trainer.evaluate(data)["eval_loss"], trainer.train().training_loss


@pytest.mark.parametrize(
    ("kind", "settings", "is_plain"),
    [
        ("llama", {}, True),
        ("gemma2", {"final_logit_softcapping": 2.0}, False),
        ("granite", {"logits_scaling": 4.0}, False),
    ],
)
def test_a_model_that_caps_or_scales_its_logits_takes_the_plain_path(tmp_path, kind, settings, is_plain):
    took_shortcut, own, evaluated, trained = spawn(1, score_and_step, tmp_path, kind, settings).ok().values[0]
    assert took_shortcut == is_plain
    assert evaluated == pytest.approx(own, abs=1e-5) == trained


def positions_through_the_head(folder):
    from utils_clm import ClmTrainer

    counts, plain_linear = [], sliced.linear
    sliced.linear = lambda hidden, *others: counts.append(len(hidden)) or plain_linear(hidden, *others)
    rows = [
        row | {"labels": [-100] * (len(row["labels"]) - 2) + row["labels"][-2:], "bytes": 1, "rows": 1}
        for row in tiny.rows(6, language_model=True)
    ]
    trainer = tiny.trainer(folder, tiny.gpt2(), ClmTrainer, {"train_dataset": rows}, max_steps=1)
    trainer.train()
    trainer.evaluate(rows)
    return sum(counts)


def test_the_head_runs_only_where_there_is_a_target(tmp_path):
    rows = (2 * 2 + 7 + 2) + 6 + 6  # the start-up trials', the step's and the evaluation's
    assert spawn(1, positions_through_the_head, tmp_path).ok().values == [2 * rows]
