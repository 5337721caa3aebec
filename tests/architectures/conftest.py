import pytest

from tests.helpers import plain
from tests.helpers.launch import script


@pytest.fixture
def run(tmp_path):
    def launch(task, model, extra, ranks=1, out="out", texts=plain.TEXTS):
        data = plain.write_data(tmp_path / "rows.jsonl", task, texts)
        return script(
            task, f"--model_name_or_path {model} {data} --output_dir {tmp_path}/{out} {extra}", ranks
        )

    return launch
