import numpy as np
import pytest
import torch

import plait
from plait import nn
from tests.nn.twins import WIDE, assert_twins
from tests.support import full

INDICES = np.array([[0, 4, 4], [2, 4, 0]])


@pytest.mark.parametrize("padding", [-1, full(0), full(None)])
def test_an_embedding_follows_pytorch(padding):
    ours = nn.Embedding(5, 3, padding_index=padding, **WIDE)
    theirs = torch.nn.Embedding(5, 3, padding)
    np.testing.assert_array_equal(ours.weight.value == 0, theirs.weight == 0)
    assert_twins(ours, theirs, INDICES)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Embedding(0, 3), "Embedding: rows is 0"),
        (lambda: nn.Embedding(5, 2.5), "Embedding: features is 2.5"),
        (lambda: nn.Embedding(5, 3, padding_index=5), "padding_index is 5; it must be at most 4"),
        (lambda: nn.Embedding(5, 3)(INDICES / 1), "indices are float64; they must be integers"),
        (lambda: nn.Embedding(5, 3)(INDICES > 0), "indices are bool; they must be integers"),
    ],
)
def test_bad_embeddings_are_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()
