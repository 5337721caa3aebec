"""LoRA keeps the promises, and its adapter folder is a model."""

from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

from tests.helpers import faults, tiny
from tests.helpers.launch import read, results, script, slow, weight_gap
from utils_common.dropout import SparseDropout

pytestmark = pytest.mark.cpu
RUN = (
    "--use_peft --lora_r 2 --do_train --max_steps 6 --learning_rate 0.05 --eval_strategy steps "
    "--eval_steps 2 "
    "--save_steps 2 --load_best_model_at_end"
)


@pytest.mark.parametrize(
    ("task", "head"), [("glue", "classifier"), slow("qa", "qa_outputs"), ("clm", "lora_B")]
)
def test_resume_best_model_and_reloading(flags, tmp_path, task, head):
    command = f"{flags(task, dropout=True)} {RUN} --output_dir {tmp_path}"
    script(task, f"{command}/whole", 2).ok()
    script(task, f"{command}/broken", 2, before=partial(faults.at_step, 3, faults.kill))
    assert "resuming from" in script(task, f"{command}/broken", 2).ok().log
    assert weight_gap(tmp_path / "whole", tmp_path / "broken") == 0

    best = read(tmp_path / "whole/trainer_state.json")["best_metric"]
    script(task, f"{flags(task, tmp_path / 'whole')} --do_eval --output_dir {tmp_path}/again").ok()
    assert results(tmp_path / "again")["eval_loss"] == results(tmp_path / "whole")["eval_loss"] == best
    early, late = (
        safetensors.torch.load_file(tmp_path / f"whole/checkpoint-{n}/adapter_model.safetensors")
        for n in (2, 6)
    )
    assert any(head in name and not early[name].equal(late[name]) for name in early)
    assert not (tmp_path / "whole/model.safetensors").exists()


def test_layers_that_start_at_random_are_saved_with_the_adapter(flags, models, tmp_path):
    tiny.bert(transformers.BertForMaskedLM).save_pretrained(tmp_path / "no-pooler")
    start = (
        f"{flags('glue', tmp_path / 'no-pooler')} --tokenizer_name {models}/bert "
        "--labels negative,other,positive"
    )
    script("glue", f"{start} {RUN} --lora_target_modules query,value --output_dir {tmp_path}/out").ok()
    script("glue", f"{flags('glue', tmp_path / 'out')} --seed 7 --do_eval --output_dir {tmp_path}/again").ok()
    assert results(tmp_path / "again")["eval_loss"] == results(tmp_path / "out")["eval_loss"]
    assert sorted(read(tmp_path / "out/adapter_config.json")["target_modules"]) == ["query", "value"]

    script(
        "glue", f"{flags('glue', tmp_path / 'out')} --do_train --max_steps 2 --output_dir {tmp_path}/more"
    ).ok()
    assert weight_gap(tmp_path / "more", tmp_path / "out") > 0


def test_the_sparse_dropout_drops_each_value_on_its_own_with_its_probability():
    torch.manual_seed(0)
    ones = torch.ones(50, 4000, requires_grad=True)
    output = SparseDropout(0.2)(ones.T).T
    dropped = (output == 0).float()
    assert set(output.unique().tolist()) == {0, 1.25}
    assert dropped.mean().item() == pytest.approx(0.2, abs=0.003)  # over three standard errors
    assert dropped.sum(0).var().item() == pytest.approx(50 * 0.2 * 0.8, rel=0.08)  # the binomial's
    assert torch.autograd.grad(output.sum(), ones)[0].equal(output)
    assert SparseDropout(0.2).eval()(ones) is ones


def test_gradient_checkpointing_replays_the_adapters_dropout(flags, tmp_path):
    command = (
        f"{flags('clm')} --use_peft --do_train --max_steps 3 --learning_rate 0.05 --output_dir {tmp_path}"
    )
    for name, extra in ("a", "0.3"), ("b", "0.3 --gradient_checkpointing"), ("none", "0"):
        script("clm", f"{command}/{name} --lora_dropout {extra}").ok()
    assert weight_gap(tmp_path / "a", tmp_path / "b") < 1e-6 < weight_gap(tmp_path / "a", tmp_path / "none")
