import torch

from recsys import seeding


def test_bits_are_the_splitmix64_sequence():
    bits = seeding.random_bits(1234567, torch.arange(1, 4))
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [value % 2**64 for value in bits.tolist()] == expected


def test_uniform_is_open_and_even():
    values = seeding.uniform(seeding.derive_key(0, "a"), torch.arange(100_000))
    assert 0 < values.min() < values.max() < 1
    assert (torch.histc(values, 10, 0, 1) - 10_000).abs().max() < 400


def test_keys_tell_their_parts_apart():
    parts = [(1, "2"), (1, 2), (12,), ("1", "2"), (2, 1)]
    assert len({seeding.derive_key(*p) for p in parts}) == len(parts)
