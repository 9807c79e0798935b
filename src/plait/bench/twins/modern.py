"""ConvNeXt-T and ViT-S/16 in PyTorch, with timm's parameter names and its sequence of operators."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

EPS = 1e-6


def mlp(width: int) -> nn.Module:
    wide = 4 * width
    layers = OrderedDict(fc1=nn.Linear(width, wide), act=nn.GELU(), fc2=nn.Linear(wide, width))
    return nn.Sequential(layers)


def start_small(model: nn.Module, *kinds: type[nn.Module]) -> None:
    for layer in model.modules():
        if isinstance(layer, kinds):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)


class TwinChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class TwinConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm, self.mlp = nn.LayerNorm(width, EPS), mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.mlp(self.norm(self.conv_dw(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return y * self.gamma.reshape(1, -1, 1, 1) + x


def convnext_tiny() -> nn.Module:
    stages = []
    for n, depth in enumerate((3, 3, 9, 3)):
        width, parts = 96 * 2**n, OrderedDict()
        if n:
            halving = nn.Conv2d(width // 2, width, 2, 2)
            parts["downsample"] = nn.Sequential(TwinChannelNorm(width // 2, EPS), halving)
        parts["blocks"] = nn.Sequential(*(TwinConvNeXtBlock(width) for _ in range(depth)))
        stages.append(nn.Sequential(parts))
    stem = nn.Sequential(nn.Conv2d(3, 96, 4, 4), TwinChannelNorm(96, EPS))
    head = OrderedDict(
        mean=nn.AdaptiveAvgPool2d(1),
        norm=TwinChannelNorm(768, EPS),
        flat=nn.Flatten(),
        fc=nn.Linear(768, 1000),
    )
    model = nn.Sequential(
        OrderedDict(stem=stem, stages=nn.Sequential(*stages), head=nn.Sequential(head))
    )
    start_small(model, nn.Conv2d, nn.Linear)
    return model


class TwinSelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.proj(y.transpose(1, 2).flatten(2))


class TwinTransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, EPS), TwinSelfAttention(width, heads)
        self.norm2, self.mlp = nn.LayerNorm(width, EPS), mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class TwinVisionTransformer(nn.Module):
    def __init__(self, size: tuple[int, int] = (224, 224)) -> None:
        super().__init__()
        width, patches = 384, (size[0] // 16) * (size[1] // 16)
        self.cls_token = nn.Parameter(torch.randn(1, 1, width) * 1e-6)
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + patches, width) * 0.02)
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, 16, 16)))
        self.blocks = nn.Sequential(*(TwinTransformerBlock(width, 6) for _ in range(12)))
        self.norm, self.head = nn.LayerNorm(width, EPS), nn.Linear(width, 1000)
        start_small(self, nn.Linear)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patch_embed(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(len(x), -1, -1), patches], 1) + self.pos_embed
        return self.head(self.norm(self.blocks(tokens))[:, 0])
