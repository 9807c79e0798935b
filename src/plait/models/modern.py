"""ConvNeXt and the vision transformer, with timm's parameter names and initial weights."""

import numpy as np

from plait import nn, ops
from plait.core import seeding
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.core.notices import notify
from plait.nn.attention import join_heads, split_heads
from plait.nn.parts import walk
from plait.ops.checks import Tensor

_EPS = 1e-6
_DEVIATION = 0.02  # Of the initial weights.
_LAYER_SCALE = 1e-6  # A ConvNeXt block starts out close to doing nothing.
PATCH = 16


def grid_of(size: Shape) -> tuple[int, int]:
    """The rows and columns of whole patches. As in timm, the pixels beyond them are not used."""
    return size[0] // PATCH, size[1] // PATCH


def _normal(shape: Shape, deviation: float = _DEVIATION) -> Array:
    return seeding.generator().standard_normal(shape, np.float32) * np.float32(deviation)


def _start_small(model: nn.Module, *kinds: type[nn.Conv | nn.Linear]) -> None:
    for _, layer in walk(model):
        if isinstance(layer, kinds) and layer.bias is not None:
            layer.weight.load(_normal(layer.weight.shape))
            layer.bias.load(np.zeros(layer.bias.shape))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(ops.gelu(self.fc1(x)))


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        self.gamma = nn.Parameter(np.full(width, _LAYER_SCALE, np.float32))
        self.conv_dw = nn.Conv(width, width, 7, padding=3, groups=width)
        self.norm, self.mlp = nn.LayerNorm(width, eps=_EPS), Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.mlp(self.norm(self.conv_dw(x).transpose(0, 2, 3, 1))) * self.gamma
        return y.transpose(0, 3, 1, 2) + x


class ConvNeXtStage(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        self.downsample = None
        if inputs != width:
            norm = nn.LayerNorm(inputs, axis=1, eps=_EPS)
            self.downsample = nn.Sequential(norm, nn.Conv(inputs, width, 2, stride=2))
        self.blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x if self.downsample is None else self.downsample(x))


class PooledHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        self.norm, self.fc = nn.LayerNorm(width, eps=_EPS), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.norm(ops.global_avg_pool(x).reshape(x.shape[:2])))


class ConvNeXt(nn.Module):
    """The "tiny" one of Liu et al., "A ConvNet for the 2020s" (2022)."""

    def __init__(self, classes: int, channels: int, size: Shape) -> None:
        widths, depths = (96, 192, 384, 768), (3, 3, 9, 3)
        norm = nn.LayerNorm(widths[0], axis=1, eps=_EPS)
        self.stem = nn.Sequential(nn.Conv(channels, widths[0], 4, stride=4), norm)
        self.stages = nn.Sequential(*map(ConvNeXtStage, (widths[0], *widths), widths, depths))
        self.head = PooledHead(widths[-1], classes)
        _start_small(self, nn.Conv, nn.Linear)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(x)))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(join_heads(ops.attention(*split_heads(self.qkv(x), self.heads, 3))))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.norm1, self.attn = nn.LayerNorm(width, eps=_EPS), SelfAttention(width, heads)
        self.norm2, self.mlp = nn.LayerNorm(width, eps=_EPS), Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Patches(nn.Module):
    """Makes a token of each patch, row by row."""

    def __init__(self, channels: int, width: int) -> None:
        self.proj = nn.Conv(channels, width, PATCH, stride=PATCH)

    def forward(self, x: Tensor) -> Tensor:
        y = self.proj(x)
        return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]).swapaxes(1, 2)


class VisionTransformer(nn.Module):
    """ViT-S/16: that of Dosovitskiy et al., "An Image Is Worth 16x16 Words" (2021), 384 wide."""

    def __init__(self, classes: int, channels: int, size: Shape) -> None:
        width, heads, depth = 384, 6, 12
        self.grid = rows, columns = grid_of(size)
        if size[0] % PATCH or size[1] % PATCH:
            notify(
                f"vit_small: the images are {size[0]}x{size[1]}, and it sees only their top left "
                f"{rows * PATCH}x{columns * PATCH}; choose a size in multiples of {PATCH}"
            )
        self.cls_token = nn.Parameter(_normal((1, 1, width), 1e-6))
        self.pos_embed = nn.Parameter(_normal((1, 1 + rows * columns, width)))
        self.patch_embed = Patches(channels, width)
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width, eps=_EPS), nn.Linear(width, classes)
        _start_small(self, nn.Linear)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patch_embed(x)
        if grid_of(x.shape[2:]) != self.grid:
            height, width = (count * PATCH for count in self.grid)
            raise InvalidArgument(
                f"vit_small: x has shape {x.shape}, and the model has learned the positions of "
                f"{height}x{width} images; resize them, or make it with size={x.shape[2:]}"
            )
        first = ops.broadcast_to(self.cls_token, (len(patches), *self.cls_token.shape[1:]))
        tokens = ops.concat([first, patches], axis=1) + self.pos_embed
        return self.head(self.norm(self.blocks(tokens))[:, 0])
