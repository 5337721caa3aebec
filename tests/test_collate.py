"""PadCollator pads what belongs to tokens, and leaves every value as it was."""

import torch

from utils_common.collate import PER_TOKEN, PadCollator, widen

DECLARED = (*PER_TOKEN, "weights")
ROWS = [
    {"input_ids": [5, 6, 7], "weights": [0.7, 1, 0.5], "weight": 1, "tags": [1.0, 0.0], "name": "a"},
    {"input_ids": [8], "weights": [0.25], "weight": 0.75, "tags": [0.0, 0.5], "name": "b"},
]


def test_each_column_keeps_its_type_and_only_per_token_ones_are_padded():
    batch = PadCollator(9, length=4, per_token=DECLARED)(ROWS)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 9], [8, 9, 9, 9]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]
    assert batch["input_ids"].dtype == batch["attention_mask"].dtype == torch.int64
    assert torch.equal(batch["weights"], torch.tensor([[0.7, 1, 0.5, 0], [0.25, 0, 0, 0]]))
    assert batch["weight"].tolist() == [1, 0.75]
    assert batch["tags"].tolist() == [[1, 0], [0, 0.5]]
    assert batch["name"] == ["a", "b"]


def test_left_padding_and_labels_of_their_own_length():
    rows = [{"input_ids": [5, 6, 7], "labels": [1]}, {"input_ids": [8], "labels": [1, 2]}]
    batch = PadCollator(9, side="left")(rows)
    assert batch["input_ids"].tolist() == [[5, 6, 7], [9, 9, 8]]
    assert batch["labels"].tolist() == [[1, -100], [1, 2]]


def test_widening_is_padding_further():
    wide, plain = widen(PadCollator(9)(ROWS), DECLARED, 8, 9), PadCollator(9, 8, per_token=DECLARED)(ROWS)
    assert all(torch.equal(wide[name], plain[name]) for name in plain if name != "name")


def test_class_shares_are_not_padded_when_they_happen_to_be_as_many_as_the_tokens():
    assert PadCollator(0, 6)([{"input_ids": [1, 2], "labels": [0.25, 0.75]}])["labels"].tolist() == [
        [0.25, 0.75]
    ]
