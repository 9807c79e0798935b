"""The benchmark's networks in PyTorch. Tests load their weights into Plait's, name for name."""

import itertools
from collections import OrderedDict

import torch
from torch import Tensor, nn

from plait.bench.twins import modern


def named(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(parts))


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def unit(inputs: int, outputs: int, *options: int, activation: type = nn.ReLU) -> nn.Module:
    layers = conv(inputs, outputs, *options), nn.BatchNorm2d(outputs), activation(inplace=True)
    return nn.Sequential(*layers)


class TwinSkip(nn.Sequential):
    """x plus what its layers make of x."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x


def small() -> nn.Module:
    features = [unit(1, 32), nn.MaxPool2d(2), unit(32, 64), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)]
    return nn.Sequential(*features, *head)


def resnet9() -> nn.Module:
    layers = [unit(3, 64)]
    for width in 128, 256, 512:
        layers.append(nn.Sequential(unit(width // 2, width), nn.MaxPool2d(2)))
        if width != 256:
            layers.append(
                TwinSkip(OrderedDict(body=nn.Sequential(unit(width, width), unit(width, width))))
            )
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


class TwinResidualBlock(nn.Module):
    def __init__(self, shapes: list[tuple[int, int, int, int]], stride: int) -> None:
        super().__init__()
        for n, shape in enumerate(shapes, 1):
            self.add_module(f"conv{n}", conv(*shape))
            self.add_module(f"bn{n}", nn.BatchNorm2d(shape[1]))
            if n < len(shapes):
                self.add_module(f"relu{n}", relu())
        inputs, outputs = shapes[0][0], shapes[-1][1]
        projection = conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*projection) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        *body, shortcut = self.children()
        y = x
        for layer in body:
            y = layer(y)
        return torch.relu_(y + shortcut(x))


def resnet(depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    stages, inputs = {}, 64
    for stage, depth in enumerate(depths):
        width, blocks = 64 * 2**stage, []
        for stride in [2 if stage else 1] + [1] * (depth - 1):
            plain = [(inputs, width, 3, stride), (width, width, 3, 1)]
            narrow = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
            blocks.append(TwinResidualBlock(narrow if bottleneck else plain, stride))
            inputs = 4 * width if bottleneck else width
        stages[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    stem = {
        "conv1": conv(3, 64, 7, 2),
        "bn1": nn.BatchNorm2d(64),
        "relu": relu(),
        "pool": nn.MaxPool2d(3, 2, 1),
    }
    return named(
        **stem,
        **stages,
        mean=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        fc=nn.Linear(inputs, 1000),
    )


def alexnet() -> nn.Module:
    layers = []
    for n, (inputs, outputs, kernel, groups) in enumerate(
        [(3, 96, 11, 1), (96, 256, 5, 2), (256, 384, 3, 1), (384, 384, 3, 2), (384, 256, 3, 2)]
    ):
        stride, padding = (1, kernel // 2) if n else (4, 0)
        layers += [nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups), relu()]
        layers += [nn.LocalResponseNorm(5, k=2.0)] if n < 2 else []
        layers += [nn.MaxPool2d(3, 2)] if n in (0, 1, 4) else []
    layers.append(nn.Flatten())
    for inputs in 9216, 4096:
        layers += [nn.Dropout(0.5), nn.Linear(inputs, 4096), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(4096, 1000))


def vgg16() -> nn.Module:
    features, head, inputs = [], [], 3
    for widths in [64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3:
        for width in widths:
            features += [nn.Conv2d(inputs, width, 3, padding=1), relu()]
            inputs = width
        features.append(nn.MaxPool2d(2))
    for inputs in 25088, 4096:
        head += [nn.Linear(inputs, 4096), relu(), nn.Dropout(0.5)]
    classifier = nn.Sequential(*head, nn.Linear(4096, 1000))
    return named(
        features=nn.Sequential(*features),
        mean=nn.AdaptiveAvgPool2d(7),
        flat=nn.Flatten(),
        classifier=classifier,
    )


def mobilenet_v2() -> nn.Module:
    widths = [32, 16, 24, 24, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320]
    six = {"activation": nn.ReLU6}
    features = [unit(3, 32, 3, 2, **six)]
    for n, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        wide, stride = inputs * (6 if n else 1), 2 if n in (1, 3, 6, 13) else 1
        layers = [unit(inputs, wide, 1, **six)] if n else []
        layers += [
            unit(wide, wide, 3, stride, wide, **six),
            conv(wide, outputs, 1),
            nn.BatchNorm2d(outputs),
        ]
        kind = TwinSkip if inputs == outputs else nn.Sequential
        features.append(kind(OrderedDict(conv=nn.Sequential(*layers))))
    body = nn.Sequential(*features, unit(320, 1280, 1, **six), nn.AdaptiveAvgPool2d(1))
    return named(features=body, classifier=nn.Sequential(nn.Flatten(), nn.Linear(1280, 1000)))


class TwinDilations(nn.Module):
    def __init__(self, layer: type, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            layer(inputs, width, 3, stride, n, dilation=n) for n in (1, 2, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.leaky_relu_(torch.cat([branch(x) for branch in self.convs], 1))


def autoencoder() -> nn.Module:
    down = [
        TwinDilations(nn.Conv2d, *shape)
        for shape in [(3, 16, 1), (48, 16, 2), (48, 32, 2), (96, 32, 1)]
    ]
    up = [TwinDilations(nn.ConvTranspose2d, inputs, 16, 2) for inputs in (96, 48)]
    return nn.Sequential(*down, *up, nn.Conv2d(48, 3, 3, padding=1))


class TwinUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        falling, rising = (
            [3, 32, 64, 128, 256, 512],
            list(itertools.pairwise([512, 256, 128, 64, 32])),
        )
        self.down = nn.ModuleList(
            nn.Sequential(unit(a, b), unit(b, b)) for a, b in itertools.pairwise(falling)
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in rising)
        self.merge = nn.ModuleList(nn.Sequential(unit(a, b), unit(b, b)) for a, b in rising)
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.down[0](x)]
        for down in self.down[1:]:
            levels.append(down(nn.functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([levels.pop(), up(x)], 1))
        return self.head(x)


BUILDERS = {
    "small": small,
    "resnet9": resnet9,
    "resnet18": lambda: resnet((2, 2, 2, 2), bottleneck=False),
    "resnet34": lambda: resnet((3, 4, 6, 3), bottleneck=False),
    "resnet50": lambda: resnet((3, 4, 6, 3), bottleneck=True),
    "alexnet": alexnet,
    "vgg16": vgg16,
    "mobilenet_v2": mobilenet_v2,
    "autoencoder": autoencoder,
    "unet": TwinUNet,
    "convnext_tiny": modern.convnext_tiny,
    "vit_small": modern.TwinVisionTransformer,
}


def create(name: str, **options: object) -> nn.Module:
    return BUILDERS[name](**options)
