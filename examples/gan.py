"""A GAN, as networks that are chained by their separate phases."""

import numpy as np
from common import DATA, STEPS, arguments, batches, pixels, write_sheet

import plait
from plait import nn, optim

args = arguments("gan", epochs=40)

b = nn.Builder(activation=("leaky_relu", 0.2), seed=0)
generator = b.Sequential(
    b.Linear(64, 64 * 7 * 7), b.Reshape((64, 7, 7)), b.BatchNorm(64), b.Activation(),
    b.ConvTranspose(64, 32, 4, stride=2, padding=1), b.BatchNorm(32), b.Activation(),
    b.ConvTranspose(32, 16, 4, stride=2, padding=1), b.BatchNorm(16), b.Activation(),
    b.Output(16, 1, 3, padding=1), b.Sigmoid(),
)  # fmt: skip
discriminator = b.Sequential(
    b.Vanilla(1, 32, 4, stride=2, padding=1),
    b.Vanilla(32, 64, 4, stride=2, padding=1),
    b.Flatten(), b.Dropout(keep=0.7), b.Linear(64 * 7 * 7, 1),
)  # fmt: skip

painter = plait.Network(generator, optimizer=optim.Adam(1e-3, betas=(0.5, 0.999)))
critic = plait.Network(
    discriminator, loss=nn.GANLoss(), optimizer=optim.Adam(1e-3, betas=(0.5, 0.999))
)
# The same discriminator with the generator's loss. It only passes gradients through.
judge = plait.Network(discriminator, loss=nn.GANLoss(generator=True))

real, fake = np.ones((50, 1), np.float32), np.zeros((50, 1), np.float32)
noise, test = b.random_normal((1000, 64)), pixels(DATA.test)
log = plait.RunLog(args.run, steps=args.epochs * STEPS, overwrite=True)
for epoch in range(args.epochs):
    for x, _ in batches(epoch):
        painted = painter.forward(b.random_normal((50, 64)))
        log.step(critic, np.concatenate([x, painted]), np.concatenate([real, fake]))
        loss = judge.forward(painted, real, input_gradient=True, parameter_gradients=False)
        log.scalar("loss: generator", loss)
        painter.backward(judge.backward())
        painter.update()
    # A GAN's losses say little, so compare each pixel's mean and spread with those of real images.
    samples = painter.predict(noise)
    gap = np.abs(samples.mean(0) - test.mean(0)) + np.abs(samples.std(0) - test.std(0))
    print(f"epoch {epoch + 1}  gap to real images {gap.mean():.4f}")
    log.scalar("gap to real images", gap.mean())
    log.images("samples", samples[:32])
log.close()

write_sheet(args.out, np.split(samples[:56], 4))
