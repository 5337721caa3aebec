"""LoRA keeps the promises, and its adapter folder is a model."""

from functools import partial

import pytest
import safetensors.torch
import transformers

from tests.helpers import faults, tiny
from tests.helpers.launch import read, results, script, slow, weight_gap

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
