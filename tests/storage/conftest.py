import pytest

from tests.helpers.launch import script


@pytest.fixture
def train(flags, tmp_path):
    def run(extra="", first="", **options):
        return script(
            "glue",
            f"{first} {flags('glue')} --do_train --max_steps 4 --save_steps 2 "
            f"--output_dir {tmp_path}/out {extra}",
            **options,
        )

    return run
