"""A classifier with a mixture of experts, on four ranks: mpiexec -n 4 python experts.py"""

import numpy as np
from common import DATA, arguments, pixels, write_sheet

import plait
from plait import dist, nn, ops, optim

args = arguments("experts", epochs=8)
mesh = dist.Mesh(ep=2, tp=2)  # Each rank has half the hidden units of four of the eight experts.


class Classifier(nn.Module):
    def __init__(self) -> None:
        self.embed = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU())
        self.experts = dist.MixtureOfExperts(64, 128, 8, mesh=mesh, top_k=2, capacity=1.5)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = self.embed(x)
        mixed, balance = self.experts(x)
        return self.head(x + mixed), balance


def loss(outputs, labels):
    logits, balance = outputs
    return ops.cross_entropy(logits, labels) + 0.02 * balance


model = Classifier()
net = plait.Network(model, loss=loss, optimizer=optim.Adam(4e-3), mesh=mesh)
plait.fit(
    net,
    DATA,
    epochs=args.epochs,
    batch_size=100,
    schedule=optim.one_cycle(),
    out=args.run,
    overwrite=True,
)

# Every rank predicts its quarter, since each needs the others' experts.
x = DATA.preprocessing(DATA.test.images)
logits, balance = net.predict(np.split(x, 4)[mesh.world.rank])
guesses = dist.all_gather(logits, group=mesh.world).argmax(1)
if mesh.world.rank == 0:
    print(f"test accuracy {np.mean(guesses == DATA.test.labels):.3f}  balance {balance:.2f}")
    # A row for each expert, with the images that the router is surest to send there.
    chances = ops.softmax(model.experts.router(model.embed(x)))
    write_sheet(args.out, [pixels(DATA.test)[np.argsort(-own)[:14]] for own in chances.T])
