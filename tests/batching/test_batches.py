"""The batch plan."""

import random

from utils_common.batching import batches


def test_a_split_step_holds_each_row_once_within_the_batch_size():
    chance = random.Random(0)
    for _ in range(300):
        lengths = [chance.randrange(1, 3000) for _ in range(chance.randrange(1, 40))]
        ranks, max_rows = chance.randrange(1, 5), chance.randrange(1, 9)
        passes = batches.split_step(lengths, ranks, max_rows, chance.choice([None, batches.CPU, batches.GPU]))
        assert sorted(sum(passes, [])) == list(range(len(lengths)))
        assert max(len(positions[::ranks]) for positions in passes) <= max_rows


def test_a_cpu_splits_an_uneven_step_and_a_gpu_only_a_large_one():
    uneven = [5, 60] * 16
    assert [len(part) for part in batches.split_step(uneven, 1, 32, batches.CPU)] == [16, 16]
    assert [len(part) for part in batches.split_step([128] * 16, 1, 32, batches.CPU)] == [8, 8]
    assert len(batches.split_step(uneven, 1, 32, batches.GPU)) == 1
    assert len(batches.split_step([100, 2000] * 16, 1, 32, batches.GPU)) == 2


def test_dealing_gives_equal_steps_each_batch_once_and_even_costs():
    for count in range(1, 30):
        hands = [list(batches.deal(range(count), rank, 3)) for rank in range(3)]
        assert len({len(hand) for hand in hands}) == 1
        assert sorted(batch for hand in hands for batch, is_filler in hand if not is_filler) == list(
            range(count)
        )
    assert len({sum(cost for cost, _ in batches.deal(range(24), rank, 3)) for rank in range(3)}) == 1


def test_evaluation_batches_shrink_with_long_rows_and_grow_with_short_ones_of_like_length():
    lengths = [10] * 30 + [500] * 9 + [5] * 3
    assert [len(batch) for batch in batches.evaluation_batches(lengths, 8, batches.GPU, False)] == [8] * 5 + [
        2
    ]
    grown = list(batches.evaluation_batches(lengths, 8, batches.PassCosts(0, 200, 2500), True))
    assert [len(batch) for batch in grown] == [5, 5, 20, 9, 3]
    assert sorted(sum(grown, [])) == list(range(42))


def test_compiled_widths():
    assert batches.COMPILED_WIDTHS[:9] == (32, 64, 128, 192, 256, 384, 512, 768, 1024)


def test_the_widths_for_graphs_follow_the_rows():
    lengths = [14] * 50 + [30] * 30 + [100] * 15 + [500] * 5
    assert batches.graph_widths(lengths, 1) == [16, 32, 104, 504]
    assert batches.graph_widths(lengths, 32) == [104, 504]  # nearly every batch has a long row
