import itertools

import pytest
import torch

import plait
from plait import nn


def pytorchs(size, kernel, transposed, **options):
    conv = torch.nn.functional.conv_transpose1d if transposed else torch.nn.functional.conv1d
    try:
        return conv(torch.zeros(1, 1, size), torch.zeros(1, 1, kernel), **options).shape[2]
    except RuntimeError:
        return None


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("size", "kernel"), [(7, 3), (8, 2), (5, 4)])
def test_sizes_and_the_search_agree_with_trying_everything_in_pytorch(size, kernel, transposed):
    expected = {}
    for d, s in itertools.product(range(1, 4), repeat=2):
        for p, extra in itertools.product(
            range((kernel - 1) * d + 1), range(s if transposed else 1)
        ):
            options = {"stride": s, "padding": p, "dilation": d}
            options |= {"output_padding": extra} if transposed else {}
            if found := pytorchs(size, kernel, transposed, **options):
                assert nn.output_size(size, kernel, transposed=transposed, **options) == found
                expected.setdefault(found, set()).add(tuple(options.items()))
    for wanted in range(1, 30):
        answers = nn.find_options(
            size, wanted, kernel, transposed=transposed, max_stride=3, max_dilation=3
        )
        assert {tuple(answer.items()) for answer in answers} == expected.get(wanted, set())


def test_the_plainest_answer_comes_first_and_fits_a_layer():
    assert nn.find_options(28, 14, 3)[0] == {"stride": 2, "padding": 1, "dilation": 1}
    options = nn.find_options((7, 5), (14, 5), 3, transposed=True)[0]
    y = nn.ConvTranspose(1, 1, 3, **options)(nn.Builder().zeros((1, 1, 7, 5)))
    assert y.shape[2:] == nn.output_size((7, 5), 3, transposed=True, **options) == (14, 5)


def test_an_impossible_size_is_refused():
    with pytest.raises(plait.InvalidArgument, match=r"output_size: the filter spans \(5,\)"):
        nn.output_size(3, 5)
