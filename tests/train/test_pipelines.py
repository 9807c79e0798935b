"""`fit` on a user's own data sets, loaders and augmentations."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import torchvision
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.transforms import v2

import plait
from plait import nn, ops, optim
from plait.data import Augmentation, Dataset, Preprocessing, Split
from tests.data.files import CLASSES, class_folders, pictures, squares

IMAGES, LABELS = pictures(36)
X = (IMAGES.transpose(0, 3, 1, 2) / 128 - 1).astype(np.float32, order="C")
SHARED = np.random.default_rng()


def network(outputs=3, **options):
    plait.seed(0)
    model = nn.Sequential(nn.Conv(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, outputs))
    return plait.Network(model, optimizer=optim.Adam(0.01), **options)


def weights(data, net=None, **options):
    net = net or network()
    plait.fit(net, data, **{"epochs": 2, "batch_size": 8, "progress": False} | options)
    return np.concatenate([own.ravel() for own in net.state_dict().values()]).tobytes()


class Noisy(torch.utils.data.Dataset):
    """It draws from every kind of generator, none of which it has seeded."""

    classes = CLASSES

    def __init__(self):
        self.own = [random.Random(), np.random.RandomState(), torch.Generator()]
        self.own[2].seed()

    def __len__(self):
        return len(X)

    def noise(self):
        usual = random.random() + np.random.rand() + torch.rand(()).item() + SHARED.random()
        own = (
            self.own[0].random() + self.own[1].rand() + torch.rand((), generator=self.own[2]).item()
        )
        return (usual + own) / 20

    def __getitem__(self, n):
        return torch.from_numpy(X[n]) + self.noise(), int(LABELS[n])


class StopAt(plait.Observer):
    def __init__(self, step):
        self.step = step

    def after_step(self, run, result):
        if run.step == self.step:
            run.stop()


def test_an_indexable_set_trains_as_the_same_arrays_do():
    plain = Preprocessing([0] * 3, [1] * 3)
    wanted = weights(Dataset(Split(X, LABELS), preprocessing=plain))
    assert weights(TensorDataset(torch.tensor(X), torch.tensor(LABELS))) == wanted
    assert (
        weights([{"image": x.astype(float), "label": y} for x, y in zip(X, LABELS, strict=True)])
        == wanted
    )


def test_the_bits_depend_on_the_seed_and_not_on_the_workers_or_the_generators():
    np.random.seed(1)
    found = {weights(Noisy(), workers=workers) for workers in (0, 1, 3)}
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert len(found) == 1
    assert weights(Noisy(), seed=1) not in found


def test_each_sample_and_epoch_draws_anew():
    seen = []

    def note(image, target, rng):
        seen.append((rng.random(), random.random(), np.random.rand(), SHARED.random()))
        return image, target

    weights(Dataset(Split(X, LABELS)), augmentation=note, workers=0)
    assert len(set(np.ravel(seen[-72:]))) == 4 * 72


def test_a_function_runs_on_workers_with_the_same_bits(tmp_path):
    data, noise = plait.data.load(class_folders(tmp_path / "set", 24)), Noisy().noise

    def augment(image, target, rng):
        (tmp_path / f"{os.getpid()}.pid").touch()
        assert (image.shape, image.dtype) == ((8, 8, 3), np.uint8)
        return np.roll(image, rng.integers(4), 1) * (1 + noise()), target

    found = {weights(data, augmentation=augment, workers=workers) for workers in (0, 1, 3)}
    assert len(found) == 1
    assert weights(data) not in found
    assert len(list(tmp_path.glob("*.pid"))) == 5
    assert not any(
        psutil.pid_exists(int(x.stem)) for x in tmp_path.glob("*.pid") if x.stem != str(os.getpid())
    )


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomResizedCrop(6), v2.ColorJitter(0.3), v2.ToImage()]),
        torchvision.transforms.RandomRotation(30),
        torchvision.transforms.RandomErasing(),
        v2.Compose([v2.RandomHorizontalFlip(), v2.GaussianNoise()]),
        lambda image: image[:, :: random.choice([1, -1])],
    ],
)
def test_transforms_of_torchvision_and_functions_of_the_image_alone(transform):
    data = Dataset(Split(IMAGES.transpose(0, 3, 1, 2), LABELS))
    found = {weights(data, augmentation=transform, workers=workers) for workers in (0, 2)}
    assert len(found) == 1
    assert weights(data) not in found


class Proxy:
    __slots__ = ()

    def __getattr__(self, name):
        raise RuntimeError(name)


class Mirror:
    """Called as Albumentations' transforms are, and with a generator of its own as they have."""

    __module__, validator = "albumentations.core", Proxy()

    def __init__(self):
        self.random = np.random.default_rng()

    def __call__(self, *, image, mask):
        step = self.random.choice([1, -1])
        return {"image": image[:, ::step], "mask": mask[:, ::step]}


@pytest.mark.parametrize("transform", [Mirror(), v2.RandomHorizontalFlip()])
def test_a_librarys_transform_moves_the_masks_too(transform):
    images, masks = squares(16)
    seen = []

    class Watched(plait.Network):
        def step(self, x, target):
            seen.extend(target.tobytes() for target in target)
            np.testing.assert_array_equal(x[:, 0] > x.mean() + 0.5, target)
            return super().step(x, target)

    net = Watched(nn.Conv(1, 2, 1), optimizer=optim.SGD(0.1))
    weights(Dataset(Split(images[:, None], masks // 255)), net, augmentation=transform)
    assert len(set(seen)) > len({mask.tobytes() for mask in masks})


@pytest.mark.parametrize(
    ("function", "kind", "cause"),
    [
        (
            v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True)]),
            plait.InvalidArgument,
            "keep their scale",
        ),
        (lambda image, target, rng: image, plait.InvalidArgument, r"expected \(image, target\)"),
        (
            lambda image, target, rng: (image[..., :2], target),
            plait.InvalidArgument,
            r"\(H, W, 3\)",
        ),
        (lambda: 0, plait.InvalidArgument, r"must take \(image, target, rng\)"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(function, kind, cause):
    with pytest.raises(kind, match=cause):
        weights(Dataset(Split(IMAGES.transpose(0, 3, 1, 2), LABELS)), augmentation=function)


def test_a_workers_error_or_death_reaches_the_caller():
    parent, data = os.getpid(), Dataset(Split(X, LABELS))
    with pytest.raises(ZeroDivisionError) as caught:
        weights(data, augmentation=lambda x: x * (1 / (os.getpid() == parent)))
    assert "test_pipelines.py" in caught.value.__notes__[0]
    with pytest.raises(plait.Error, match="a worker died"):
        weights(data, augmentation=lambda x: x if os.getpid() == parent else os._exit(1))


def test_workers_end_with_a_parent_that_is_killed(tmp_path):
    code = """if True:
        import numpy as np, plait
        class Tell(plait.Observer):
            def after_step(self, run, result):
                print(flush=True)
        net = plait.Network(plait.nn.Linear(2, 2), optimizer=plait.optim.SGD(0.1))
        plait.fit(net, [(np.ones(2), 1)] * 9, epochs=10**6, observers=[Tell()], progress=False)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGKILL)
        process.stdout.read()  # It ends once no process has the pipe open.
    assert len(workers) == 2


def loader(**options):
    return DataLoader(Noisy(), 8, shuffle=True, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [Noisy, loader, lambda: loader(num_workers=2)])
@pytest.mark.parametrize("step", [5, 7])
def test_a_resumed_run_ends_with_the_same_bytes(tmp_path, make, step):
    how = Augmentation(flip=True, mixup=0.4, function=lambda x: x + random.random() / 9)
    options = {"epochs": 3, "schedule": optim.one_cycle(), "augmentation": how, "average": 0.9}
    weights(make(), validation=make(), out=tmp_path / "whole", **options)
    weights(make(), validation=make(), out=tmp_path / "cut", observers=[StopAt(step)], **options)
    weights(make(), validation=make(), out=tmp_path / "cut", resume=True, workers=1, **options)
    for name in "best.safetensors", "last.safetensors":
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def batches():
    buffer = np.empty(12, np.int64)
    for start in range(0, 36, 12):
        buffer[:] = LABELS[::-1][start : start + 12]
        yield X[::-1][start : start + 12].copy(), buffer


class Stream(IterableDataset):
    def __iter__(self):
        return batches()


@pytest.mark.parametrize("data", [batches, Stream(), [(x, y.copy()) for x, y in batches()]])
def test_an_iterable_takes_the_steps_of_a_plain_loop(data):
    net = network()
    for x, y in [(x, y.copy()) for x, y in batches()] * 2:
        net.step(x, y)
    ours = network()
    epochs = plait.fit(ours, data, epochs=2, validation=data, progress=False)
    np.testing.assert_equal(ours.state_dict(), net.state_dict())
    assert epochs[-1].validation.samples == 36
    assert epochs[-1].validation.accuracy == pytest.approx(net.evaluate(X, LABELS).accuracy)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (batches(), {}, "only once; pass the function"),
        (batches, {"schedule": optim.cosine()}, "how many batches"),
        (lambda: zip(X, LABELS, strict=True), {}, "needs a loader that batches them"),
        (lambda: iter(()), {}, "gives no batch"),
        ([], {}, "it is empty|data is empty"),
        ("photos", {}, "such as plait.data.load gives"),
        ([(X[0], "cat")], {}, "item 0 of data has 'cat'"),
        ([X[0]], {}, r"must be a pair \(input, target\)"),
        ([(X[0], 0), (X[1, :, 1:], 1)], {}, "all must have the same shape"),
        ([(X[0], 0.5)], {}, "pass loss='huber'"),
        ([(X[0], 0)], {"best": "loss"}, "need a validation split"),
        (Noisy(), {"validation": Noisy(), "best": "f1"}, "this run has loss, accuracy"),
        (Dataset(Split(X, LABELS)), {"validation": Noisy()}, "has its own validation"),
    ],
)
def test_data_that_cannot_work_is_refused(data, options, cause):
    with pytest.raises(plait.InvalidArgument, match=cause):
        weights(data, **options)


def test_an_image_folder_brings_its_classes_and_predicts_files(tmp_path):
    folder = class_folders(tmp_path / "set", 30)
    class_folders(tmp_path / "set", 3, side=12, suffix=".bmp")
    pets = torchvision.datasets.ImageFolder(folder)
    weights(Subset(pets, range(1, 33)), validation=pets, epochs=4, out=tmp_path / "plain")
    found = plait.load_checkpoint(tmp_path / "plain").predict(folder / "dog")
    assert {own.label for own in found} == {"dog"}
    pets.transform = pets.transforms = v2.Compose(
        [v2.ToImage(), v2.Resize(8), v2.ToDtype(torch.float32, True)]
    )
    weights(pets, epochs=4, out=tmp_path / "ready")
    saved = plait.load_checkpoint(tmp_path / "ready")
    assert saved.predict(pets[-1][0])[0].label == CLASSES[-1]
    with pytest.raises(plait.DataError, match="cannot prepare an image as that did"):
        saved.predict(folder / "dog")
    weights(
        pets,
        epochs=4,
        out=tmp_path / "told",
        preprocessing=Preprocessing([0] * 3, [255] * 3, size=8),
    )
    (told,) = plait.load_checkpoint(tmp_path / "told").predict(pets.samples[-1][0])
    assert told.probabilities == pytest.approx(
        saved.predict(pets[-1][0])[0].probabilities, abs=1e-5
    )


class Both(nn.Module):
    def __init__(self):
        self.classes, self.value = nn.Linear(192, 3), nn.Linear(193, 1)

    def forward(self, image, extra):
        flat = image.reshape(len(image), -1)
        return self.classes(flat), self.value(ops.concat([flat, extra]))


def test_inputs_and_targets_may_be_tuples(tmp_path):
    extra = np.linspace(-1, 1, 36)
    samples = [
        ((x, [e]), (y, [y + e])) for x, y, e in zip(X, LABELS.tolist(), extra.tolist(), strict=True)
    ]
    net = plait.Network(Both(), loss=("cross_entropy", "mse"), optimizer=optim.Adam(0.01))

    def error(outputs, targets):
        return abs(outputs[1] - targets[1]).mean()

    options = {"metrics": [error], "best": "error", "out": tmp_path, "augmentation": None}
    epochs = plait.fit(
        net, samples, validation=samples, epochs=30, batch_size=12, progress=False, **options
    )
    errors = [own.validation.scores["error"] for own in epochs]
    assert min(errors) < 0.3 < errors[0]
    assert epochs[-1].validation.accuracy == 1
    assert plait.load_checkpoint(tmp_path).epoch == np.argmin(errors) + 1


@pytest.mark.parametrize(
    ("targets", "outputs", "loss", "title", "good"),
    [
        (LABELS * 2.5 + 1, 1, "mse", "relative error", lambda x: x < 0.3),
        (
            np.eye(3, dtype=int)[LABELS] | np.eye(3, dtype=int)[LABELS // 2],
            3,
            "binary_cross_entropy",
            "mean average precision",
            lambda x: x > 0.95,
        ),
        (LABELS == 1, 1, "binary_cross_entropy", "mean average precision", lambda x: x > 0.95),
        (np.eye(3)[LABELS], 3, "cross_entropy", "accuracy", lambda x: x > 0.95),
    ],
)
@pytest.mark.parametrize("is_own", [False, True])
def test_the_task_follows_from_the_targets_and_the_loss(
    targets, outputs, loss, title, good, is_own
):
    split = Split(X, targets)
    data = list(zip(X, targets, strict=True)) if is_own else Dataset(split, validation=split)
    options = {"validation": data if is_own else None, "augmentation": Augmentation(mixup=0.1)}
    own = plait.fit(
        network(outputs, loss=loss), data, epochs=8, batch_size=6, progress=False, **options
    )[-1].validation
    assert good(({"accuracy": own.accuracy} | own.scores)[title])


PIXELS = IMAGES.transpose(0, 3, 1, 2)


def pairs(x, targets=LABELS):
    return list(zip(x, targets, strict=True))


def test_pytorchs_own_sums_have_the_same_bits_without_workers():
    class Large(Noisy):
        def __getitem__(self, n):
            return torch.tensor(X[n]) + torch.rand(400_000).sub(0.5).sum(), LABELS[n]

    threads = torch.get_num_threads()
    assert weights(Large(), workers=0) == weights(Large(), workers=2)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "function",
    [
        v2.RandomApply([v2.Normalize([0.5], [0.5])], 0.01),
        lambda image: (image - 0.45) / 0.22,
        v2.ToPILImage(),
    ],
)
def test_a_function_may_not_change_the_scale_of_floats_either(function):
    with pytest.raises(plait.InvalidArgument, match="scale"):
        weights(pairs(np.float32(PIXELS / 255)), augmentation=function)


def test_a_transform_does_not_cut_deep_pixels_off():
    data = Dataset(Split(PIXELS * np.uint16(200), LABELS))
    found = weights(data, augmentation=v2.ColorJitter((0.99999, 1)))
    np.testing.assert_allclose(*(np.frombuffer(x, "f") for x in (found, weights(data))), atol=0.01)


@pytest.mark.parametrize("batched", [list, lambda own: DataLoader(own, 8)])
def test_validation_that_is_prepared_otherwise_is_refused_before_any_step(batched):
    net = network()
    for train, held in (PIXELS, X), (X, PIXELS):
        with pytest.raises(plait.InvalidArgument, match="prepare data and validation in the same"):
            weights(pairs(train), net, validation=batched(pairs(held)))
    np.testing.assert_equal(net.state_dict(), network().state_dict())


def test_validation_may_not_number_the_classes_otherwise():
    (fewer := Noisy()).classes = CLASSES[1:]
    with pytest.raises(plait.InvalidArgument, match="give both the same classes"):
        weights(Noisy(), validation=fewer)


def test_channels_last_images_and_their_maps_are_turned_in_a_loader_too():
    last, found = pairs(*[X.transpose(0, 2, 3, 1).copy()] * 2), []
    for held in pairs(X, X), last, DataLoader(last, 8):
        plait.seed(0)
        net = plait.Network(nn.Conv(3, 3, 1), loss="mse", optimizer=optim.SGD(0.1))
        found += plait.fit(net, last, validation=held, epochs=1, progress=False)
    assert [x.validation.loss for x in found] == pytest.approx([found[0].validation.loss] * 3)


@pytest.mark.parametrize("labels", [LABELS[:, None], LABELS.astype("f")])
def test_a_class_may_be_a_float_or_have_an_axis_of_its_own(labels):
    assert weights(pairs(X, labels)) == weights(pairs(X))


def test_an_error_is_compared_with_guessing_the_mean_of_the_training_data():
    held, net = pairs(X, LABELS + 100.0), network(1, loss="mse")
    (epoch,) = plait.fit(net, pairs(X, LABELS * 1.0), validation=held, epochs=1, progress=False)
    scores = epoch.validation.scores
    assert scores["relative error"] == pytest.approx(scores["mean absolute error"] / 100)


def test_a_metric_gets_all_keypoints_at_once():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10), nn.Apply(lambda y: y.reshape(-1, 5, 2)))
    net = plait.Network(model, loss="mse", optimizer=optim.SGD(0.01))
    data, metrics = pairs(X, np.zeros((36, 5, 2), "f")), {"count": lambda y, _: len(y)}
    (epoch,) = plait.fit(net, data, validation=data, epochs=1, batch_size=8, metrics=metrics)
    assert epoch.validation.scores["count"] == 36


def test_a_run_takes_only_inputs_on_its_own_scale_and_scores_ready_ones(tmp_path):
    weights(pairs(X), epochs=6, out=tmp_path / "ready")
    report = plait.evaluate(tmp_path / "ready", Dataset(Split(X, LABELS)))
    assert (report.samples, report.scores["accuracy"]) == (36, 1)
    with pytest.raises(plait.DataError, match="prepared in the same way"):
        plait.load_checkpoint(tmp_path / "ready").predict(PIXELS)
    weights(pairs(X), out=tmp_path / "told", preprocessing=Preprocessing([128] * 3, [128] * 3))
    with pytest.raises(plait.InvalidArgument, match="as standardised ones do"):
        plait.load_checkpoint(tmp_path / "told").predict(X)


def test_evaluate_leaves_out_the_groups_that_a_data_set_has_trained_on(tmp_path):
    whole = Split(PIXELS, LABELS, groups=np.arange(36) // 4)
    data = Dataset(whole.take(slice(22)), test=whole.take(slice(22, None)))
    weights(data, out=tmp_path)
    assert plait.evaluate(tmp_path, data).samples == 12
    assert plait.evaluate(tmp_path, data, include_trained=True).samples == 14
