"""A denoiser with parts of its own: a layer and a loss made of operators, and a layer in NumPy."""

import numpy as np
from common import DATA, STEPS, arguments, batches, pixels, write_sheet

import plait
from plait import nn, ops, optim

args = arguments("custom_parts", epochs=6)


class ChannelGate(nn.Module):
    """Lets each image turn its channels up or down. Plait differentiates and fuses it."""

    def __init__(self, channels: int) -> None:
        self.mix = nn.Conv(channels, channels, 1)

    def forward(self, x):
        return x * ops.sigmoid(self.mix(ops.global_avg_pool(x))) * 2


class Ripple(nn.NumpyLayer):
    """x + a * sin(x), with a learned a. There is no sine among the operators."""

    def __init__(self) -> None:
        self.a = nn.Parameter(np.zeros((), np.float32))

    def forward(self, x, a):
        return x + a * np.sin(x)

    def backward(self, y, dy, x, a):
        return dy * (1 + a * np.cos(x)), np.sum(dy * np.sin(x))


def sharp_loss(y, target):
    """The error of the pixels, and that of the steps between neighbours."""
    error = y - target
    steps = error[:, :, 1:] - error[:, :, :-1], error[:, :, :, 1:] - error[:, :, :, :-1]
    return ops.mse(y, target) + sum(ops.reduce(step**2, "mean") for step in steps) / 4


model = nn.Sequential(
    nn.Noise(0.3),  # In training only.
    nn.Neutral(1, (8, 8), 3), ChannelGate(16),
    nn.Neutral(16, (8, 8), 3), ChannelGate(16),
    nn.Output(16, 1, 3, padding=1), Ripple(),
)  # fmt: skip
net = plait.Network(model, loss=sharp_loss, optimizer=optim.Adam(5e-3))

test = pixels(DATA.test)
noisy = test + ops.random_normal(test.shape, std=0.3, seed=0)
log = plait.RunLog(args.run, steps=args.epochs * STEPS, overwrite=True)
for epoch in range(args.epochs):
    for x, _ in batches(epoch):
        log.step(net, x, x)
    cleaned = net.predict(noisy)
    print(f"epoch {epoch + 1}  a {model[-1].a.value:.3f}  test error {ops.mse(cleaned, test):.4f}")
    log.evaluate(net, noisy, test)
    log.scalar("ripple", model[-1].a.value)
log.close()

write_sheet(args.out, [test[:14], noisy[:14], cleaned[:14]])
