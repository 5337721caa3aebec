"""Each script on many architectures, against a plain loop that takes one unpadded row at a time."""

import peft
import pytest

from tests.helpers import plain, zoo
from tests.helpers.launch import results, script

pytestmark = pytest.mark.cpu
QUICK = {("mobilebert", "glue"), ("t5", "qa"), ("llama", "glue"), ("mamba", "clm")}
GRID = [pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow) for pair in zoo.PAIRS]


def trained_and_reloaded(task, base, folder, extra=""):
    """The score after two steps on two ranks, which the saved folder must repeat on one."""
    data = f"{plain.write_data(folder / 'rows.jsonl', task)} --do_eval --output_dir {folder}"
    script(task, f"--model_name_or_path {base} {plain.STEPS} {extra} {data}/out", 2).ok()
    script(task, f"--model_name_or_path {folder}/out {data}/again").ok()
    assert results(folder / "again")["eval_loss"] == results(folder / "out")["eval_loss"]
    return results(folder / "out")["eval_loss"]


@pytest.mark.parametrize(("kind", "task"), GRID)
def test_training_and_scores_equal_a_plain_loop(tmp_path, kind, task):
    base = zoo.save(tmp_path / "base", kind, task)
    score, expected = trained_and_reloaded(task, base, tmp_path), plain.train(base, task)
    assert (
        plain.gap(plain.load(tmp_path / "out", task), expected)
        < 1e-5
        < plain.gap(plain.load(base, task), expected)
    )
    assert score == pytest.approx(plain.loss(expected, base, task).item(), abs=1e-4)


@pytest.mark.parametrize(("kind", "task"), GRID)
def test_lora_trains_and_its_merged_weights_give_its_score(tmp_path, kind, task):
    base = zoo.save(tmp_path / "base", kind, task)
    score = trained_and_reloaded(task, base, tmp_path, "--use_peft")
    adapted = peft.PeftModel.from_pretrained(plain.load(base, task), tmp_path / "out")
    assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
    assert score == pytest.approx(plain.loss(adapted.merge_and_unload(), base, task).item(), abs=1e-4)
