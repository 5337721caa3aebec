import pytest

from tests.helpers import plain
from tests.helpers.launch import script


@pytest.fixture
def train(tmp_path):
    """Two steps and an evaluation, from `base` into out/."""

    def run(task, base, extra="", ranks=1, program=None, **options):
        data = plain.write_data(tmp_path / "rows.jsonl", task)
        command = f"--model_name_or_path {base} {data} {plain.STEPS} --do_eval --output_dir {tmp_path}/out"
        return script(program or task, f"{command} {extra}", ranks, **options)

    return run
