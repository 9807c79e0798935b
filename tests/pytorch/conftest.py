import pytest
import torch

from plait.pytorch import pieces


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    pieces._told.clear()
    torch.manual_seed(0)
