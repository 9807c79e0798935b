import copy
import functools
import json
import signal
import subprocess
from unittest import mock

import numpy as np
import pytest

import plait
from plait import dist, nn, ops, optim
from plait.data import Dataset, Split
from plait.dist.group import MpiGroup
from tests.data.files import class_folders, squares
from tests.dist.launch import ROOT, job, on_ranks, words
from tests.support import assert_close, check_gradients, normal


def convnet(seed=0):
    b = nn.Builder(dtype="float64", seed=seed)
    return b.Sequential(
        b.Conv(2, 4, 3, bias=False), b.BatchNorm(4), b.ReLU(), b.Flatten(),
        b.Linear(36, 5, bias=False), b.BatchNorm(5), b.Linear(5, 3),
    )  # fmt: skip


def assert_same_state(ours, theirs):
    for name, array in theirs.items():
        np.testing.assert_allclose(ours[name], array, 1e-9, 1e-12, err_msg=name)


def synchronized_steps():
    mesh = dist.Mesh()
    plait.train.step.ranks._BUCKET_BYTES = 256
    options = {"clip_norm": 1.0}
    one = plait.Network(convnet(), optimizer=optim.SGD(0.1, momentum=0.9), **options)
    # The ranks start from the first one's weights.
    many = plait.Network(
        convnet(mesh.world.rank), optimizer=optim.SGD(0.1, momentum=0.9), mesh=mesh,
        **options,
    )  # fmt: skip
    for step, first in enumerate([4] * 6 + [5, 5, 8, 4]):
        x, labels = normal(step, (8, 2, 5, 5), dtype="float64"), np.arange(step, step + 8) % 3
        own = [np.split(array, [first])[mesh.world.rank] for array in (x, labels)]
        if step == 9:
            loss = many.forward(*own)
            many.backward()
            many.update()
        else:
            loss = many.step(*own)
        assert loss == pytest.approx(one.step(x, labels), 1e-9)
    assert_same_state(many.state_dict(), one.state_dict())
    ours, theirs = many.evaluate(*own), one.evaluate(x, labels)
    assert (ours.loss, ours.accuracy, ours.samples) == (
        pytest.approx(theirs.loss, 1e-9),
        theirs.accuracy,
        8,
    )
    other = convnet(7).state_dict()
    many.model.load_state_dict(other if mesh.world.rank else many.state_dict())
    with pytest.raises(plait.InvalidArgument, match="the ranks have different weights"):
        many.step(*own)
    many.load_state_dict(other)
    # Buckets leave while the backward pass is still under way.
    names = [
        getattr(step.task.op, "title", step.name)
        for step in many.plan(*own).executable.program.steps
    ]
    first_bucket = next(n for n, name in enumerate(names) if name.startswith("the gradients"))
    assert any("conv_backward_filter" in name for name in names[first_bucket:])


def test_two_ranks_with_synchronised_batch_norm_follow_one_process():
    on_ranks(2, synchronized_steps)


def unequal_images(folder):
    mesh = dist.Mesh()
    rank, shapes = mesh.world.rank, [(1, 2, 3, 3), (2, 2, 5, 4)]
    parts = [x + n for n, x in enumerate(normal(0, *shapes))]
    weights = normal(1, *shapes)
    plait.onnx.save(nn.BatchNorm(2), path := f"{folder}/{rank}.onnx", (2, 3, 3))

    def joined(arrays):
        return np.concatenate([np.moveaxis(x, 1, -1).reshape(-1, 2) for x in arrays])

    for model in nn.BatchNorm(2), plait.onnx.load(path):
        one, many = plait.Network(nn.BatchNorm(2)), plait.Network(model, mesh=mesh)
        own = slice(9) if rank == 0 else slice(9, None)
        y = many.forward(parts[rank], input_gradient=True)
        assert_close(joined([y]), one.forward(joined(parts), input_gradient=True)[own])
        assert_close(joined([many.backward(weights[rank])]), one.backward(joined(weights))[own])
        for name in "running_mean", "running_var":
            assert_close(many.state_dict()[name], one.state_dict()[name])

    def exchanges(model, **options):
        net = plait.Network(model, loss="mse", optimizer=optim.SGD(0.1), mesh=mesh, **options)
        steps = net.plan(parts[rank], parts[rank]).executable.program.steps
        return sum(getattr(x.task.op, "title", "").startswith("all_gather") for x in steps)

    model = nn.Sequential(nn.Conv(2, 2, 1), nn.BatchNorm(2))
    assert exchanges(model) > exchanges(model, sync_batch_norm=False) == 0
    model.freeze("1")
    assert exchanges(model) == 0


def test_batch_norm_takes_the_whole_batch_of_unequal_images_and_in_imported_models(tmp_path):
    on_ranks(2, unequal_images, str(tmp_path))


def uneven_epochs(folder):
    mesh = dist.Mesh()
    whole = Split(normal(0, (150, 1, 4, 4)), np.arange(150) % 3)
    data, found = Dataset(whole.take(slice(145)), validation=whole.take(slice(145, None))), []
    for own, out in (None, None), (mesh, folder):
        plait.seed(0)
        model = nn.Sequential(nn.Cast("float64"), nn.Flatten(), nn.Linear(16, 3, dtype="float64"))
        net = plait.Network(model, optimizer=optim.Adam(0.05), mesh=own, accumulate=2)
        last = plait.fit(net, data, epochs=2, batch_size=16, out=out)[-1]
        found.append(
            net.state_dict()
            | {"losses": [last.loss, last.validation.loss, last.validation.balanced_accuracy]}
        )
    assert_same_state(*found)


def test_145_samples_on_3_ranks_weigh_as_they_do_in_one_process(tmp_path):
    on_ranks(3, uneven_epochs, str(tmp_path))
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 2


def overflow_and_dropout():
    mesh = dist.Mesh()
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Dropout(keep=0.5))
    net = plait.Network(
        model, loss="mse", optimizer=optim.SGD(1e-3), precision="float16", mesh=mesh
    )
    x = normal(mesh.world.rank, (8, 4))
    net.step(x, x * (300 if mesh.world.rank else 1))
    assert net.loss_scale < 2**16
    for array in net.state_dict().values():
        first, second = dist.all_gather(array[None], group=mesh.world)
        np.testing.assert_array_equal(first, second)
    first, second = dist.all_gather(net.forward(x)[None], group=mesh.world) == 0
    assert not np.array_equal(first, second)


def test_ranks_repeat_an_overflow_together_keep_one_state_and_drop_differently():
    on_ranks(2, overflow_and_dropout)


def mixture(mesh, **options):
    plait.seed(0)
    layer = dist.MixtureOfExperts(5, 6, 4, mesh=mesh, dtype="float64", **options)
    model = nn.Sequential(nn.Linear(3, 5, dtype="float64"), layer)

    def loss(outputs, target):
        return ops.mse(outputs[0], target) + 0.1 * outputs[1]

    return plait.Network(model, loss=loss, optimizer=optim.Adam(0.02), clip_norm=0.2, mesh=mesh)


def mixture_steps(ep, tp):
    mesh = dist.Mesh(ep=ep, tp=tp)
    for is_lopsided, options in (
        (False, {"capacity": 0.8, "group_size": 6}),
        (True, {"top_k": 1, "capacity": 4}),
    ):
        one, many = mixture(None, **options), mixture(mesh, **options)
        for net in (one, many) if is_lopsided else ():
            net.model[1].router.bias.load(np.array([0, 0, 0, 9.0]))
        for step in range(10):
            x, target = normal(step, (24, 3), (24, 5), dtype="float64")
            own = [np.split(array, 4)[mesh.world.rank] for array in (x, target)]
            assert many.step(*own) == pytest.approx(one.step(x, target), 1e-9)
        assert_same_state(many.train_state.joined(many.state_dict()), one.state_dict())
        assert_close(many.predict(own[0])[0], np.split(one.predict(x)[0], 4)[mesh.world.rank], 1e-9)


@pytest.mark.parametrize(
    ("ep", "tp"), [(2, 2), *(pytest.param(n, 1, marks=pytest.mark.full) for n in (2, 4))]
)
def test_the_mixture_of_experts_follows_one_process_even_if_one_expert_gets_all(ep, tp):
    on_ranks(4, mixture_steps, ep, tp)


@pytest.mark.parametrize("capacity", [0.5, 4])
def test_the_mixture_of_experts_against_a_loop_over_its_tokens(capacity):
    layer = dist.MixtureOfExperts(3, 4, 4, capacity=capacity, activation="relu", dtype="float64")
    layer.bias2.load(normal(1, (4, 3)))
    x, w = normal(0, (2, 3, 6), dtype="float64"), layer.state_dict()
    tokens = x.transpose(0, 2, 1).reshape(12, 3)
    chances = np.exp(tokens @ w["router.weight"].T + w["router.bias"])
    chances /= chances.sum(1, keepdims=True)
    choices, exact, load = np.argsort(-chances)[:, :2], np.zeros_like(tokens), np.zeros(4)
    for k, n in np.ndindex(2, 12):
        load[e := choices[n, k]] += 1
        if load[e] <= capacity * 6:
            y = np.maximum(tokens[n] @ w["weight1"][e] + w["bias1"][e], 0) @ w["weight2"][e]
            exact[n] += (y + w["bias2"][e]) * chances[n, e] / chances[n, choices[n]].sum()
    y, balance = layer(x)
    assert_close(y, exact.reshape(2, 6, 3).transpose(0, 2, 1))
    assert_close(balance, 4 * np.sum(load / 24 * chances.mean(0)))
    check_gradients(lambda x: sum(layer(x)), x)


def mixture_epochs(ep, epochs, folder):
    mesh = dist.Mesh(ep=ep)
    plait.seed(0)
    layer = dist.MixtureOfExperts(3, 4, 4, mesh=mesh, capacity=4, dtype="float64")
    model = nn.Sequential(nn.Cast("float64"), layer, lambda y, balance: y)
    data = Dataset(Split(normal(0, (17, 3)), np.arange(17) % 3))
    net = plait.Network(model, optimizer=optim.Adam(0.05), mesh=mesh)
    plait.fit(net, data, epochs=epochs, batch_size=8, out=folder, resume=True)


def test_a_run_with_experts_resumes_on_another_mesh(tmp_path):
    on_ranks(1, mixture_epochs, 1, 2, str(tmp_path / "a"))
    on_ranks(2, mixture_epochs, 2, 1, str(tmp_path / "b"))
    on_ranks(1, mixture_epochs, 1, 2, str(tmp_path / "b"))
    on_ranks(1, mixture_epochs, 1, 1, str(tmp_path / "c"))
    on_ranks(2, mixture_epochs, 2, 2, str(tmp_path / "c"))
    for other in "bc":
        assert_same_state(*(plait.load_checkpoint(tmp_path / name).state for name in (other, "a")))


def train(ranks, folder, *options):
    command = words(ranks, "-m", "plait", "train", "set", *options)
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=300)


def test_the_command_needs_no_change_and_resumes_on_another_number_of_ranks(tmp_path):
    class_folders(tmp_path / "set", 60)
    done = train(4, tmp_path, "--epochs", 3)
    assert done.stdout.splitlines()[0].startswith("validation accuracy 100.00%"), done.stderr
    assert (done.returncode, done.stderr.count("epoch 3/3"), done.stdout.count("saved")) == (
        0,
        1,
        1,
    )
    done = train(2, tmp_path, "--out", "runs/set")
    assert done.returncode != 0
    assert "it already holds a run" in done.stderr
    assert train(2, tmp_path, "--resume", "--epochs", 4, "--sync-batch-norm").returncode == 0
    log = (tmp_path / "runs/set/log.jsonl").read_text().splitlines()
    assert [json.loads(line)["epoch"] for line in log] == [1, 2, 3, 4]


def test_a_signal_to_the_launcher_saves_the_run(tmp_path):
    class_folders(tmp_path / "set", 60)
    command = words(2, "-m", "plait", "train", "set", "--epochs", 10**6)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        next(line for line in process.stderr if line.startswith("epoch 1/"))
        process.send_signal(signal.SIGTERM)
        rest = process.stderr.read()
    epoch = plait.load_checkpoint(tmp_path / "runs/set/last.safetensors").epoch
    assert f"interrupted, and saved after {epoch} of" in rest


def test_the_example_learns_on_4_ranks(tmp_path):
    command = words(4, ROOT / "examples/experts.py", "--epochs", 2)
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=400)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split("test accuracy ")[1].split()[0]) > 0.75
    assert (tmp_path / "experts.png").exists()


class Flattening(nn.Module):
    """It divides by the norm, which makes NaN of a stand-in; and it lists its tokens itself."""

    def __init__(self, mesh):
        self.embed, self.norm = nn.Linear(3, 3, dtype="float64"), nn.BatchNorm(2, dtype="float64")
        self.experts = dist.MixtureOfExperts(3, 4, 4, mesh=mesh, capacity=9, dtype="float64")

    def forward(self, x):
        x = self.norm(self.embed(x / ops.reduce(x, "l2", axes=2, keepdims=True)))
        return ops.reshape(self.experts(ops.reshape(x, (-1, 3)))[0], (-1, 6))


def awkward_batches():
    mesh, nets = dist.Mesh(ep=2), []
    for own in None, mesh:
        plait.seed(0)
        loss = nn.CrossEntropy(weight=[0, 1, 2, 3, 4, 5], label_smoothing=0.1)
        options = {"optimizer": optim.SGD(0.1), "mesh": own, "sync_batch_norm": True}
        nets.append(plait.Network(Flattening(own), loss=loss, **options))
    (one, many), x, labels = nets, normal(0, (5, 2, 3), dtype="float64"), np.array([1, 2, 5, 0, 0])
    for first in 5, 3:
        own = [np.split(array, [first])[mesh.world.rank] for array in (x, labels)]
        assert many.step(*own) == pytest.approx(one.step(x, labels), 1e-9)
    with pytest.raises(plait.InvalidArgument, match="has label 6" if mesh.world.rank else "rank 1"):
        many.step(own[0], own[1] + 6 * mesh.world.rank)
    assert many.step(*own) == pytest.approx(one.step(x, labels), 1e-9)
    assert_same_state(many.train_state.joined(many.state_dict()), one.state_dict())
    assert many.summary(*own).layers[-1].shapes == ((len(own[0]), 6),)
    assert many.inspect(*own, layers=["norm"]).outputs["norm"].std > 0


def test_empty_ranks_class_weights_and_refusals_leave_the_one_process_result():
    on_ranks(2, awkward_batches)


def ignoring(is_wrapped):
    mesh, nets = dist.Mesh(), []
    for own in None, mesh:
        plait.seed(0)
        model, loss = nn.Conv(2, 3, (1,), dtype="float64"), nn.CrossEntropy(ignore_index=255)
        loss = functools.partial(ops.cross_entropy, ignore_index=255) if is_wrapped else loss
        nets.append(plait.Network(model, loss=loss, optimizer=optim.SGD(0.1), mesh=own))
    (one, many), x = nets, normal(0, (3, 2, 4), dtype="float64")
    labels = np.array([[0, 1, 2, 255], [255, 1, 255, 255], [255] * 4])
    for first, target in (1, labels), (2, labels), (3, labels), (1, np.full_like(labels, 255)):
        own = [np.split(array, [first])[mesh.world.rank] for array in (x, target)]
        assert many.step(*own) == pytest.approx(one.step(x, target), 1e-9)
        assert many.evaluate(*own).accuracy == pytest.approx(one.evaluate(x, target).accuracy)
    assert_same_state(many.state_dict(), one.state_dict())


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_mean_is_over_the_labels_that_count_on_all_ranks(is_wrapped):
    on_ranks(2, ignoring, is_wrapped)


def resuming_by_rank(folder):
    mesh, data = dist.Mesh(), Dataset(Split(normal(0, (8, 3)), np.arange(8) % 3))

    def trained(out, epochs, **options):
        net = plait.Network(nn.BatchNorm(3), optimizer=optim.SGD(0.1), mesh=mesh, **options)
        plait.fit(net, data, epochs=epochs, out=f"{folder}/{out}", resume=True, progress=False)
        return net.state_dict()["running_var"].tolist()

    trained("cut", 1, sync_batch_norm=False)
    assert trained("cut", 2) == trained("own", 2, sync_batch_norm=False) != trained("whole", 2)


def test_a_resumed_run_keeps_the_batch_norm_that_it_had(tmp_path):
    on_ranks(2, resuming_by_rank, str(tmp_path))


def stopping(folder):
    class Stop(plait.Observer):
        def after_step(self, run, result):
            run.stop() if run.step == 2 else None

    mesh, train = dist.Mesh(), plait.data.Split(normal(0, (40, 4)), np.arange(40) % 2)
    net = plait.Network(nn.Linear(4, 2), optimizer=optim.SGD(0.1), mesh=mesh)
    observers = [Stop()] if mesh.world.rank else []
    plait.fit(
        net, plait.data.Dataset(train), epochs=3, batch_size=8, out=folder, observers=observers
    )
    assert net.train_state.position.samples == 16


def test_one_rank_s_observer_stops_them_all(tmp_path):
    on_ranks(2, stopping, str(tmp_path))
    assert plait.load_checkpoint(tmp_path).position.samples == 16


def tags_patches_and_pipelines(folder):
    """Batches of 5 leave a rank without samples. No layer mixes samples."""
    mesh, (images, masks) = dist.Mesh(), squares(11, 24)
    rows = Split(images[:, None], np.c_[masks[:, 3, 3], masks[:, 12, 20]] > 0)
    maps, own = (
        Split(images[:, None], masks // 255),
        list(zip(images[:, None], rows.labels, strict=True)),
    )
    flat = nn.Flatten(), nn.Linear(576, 2)
    jobs = [
        (flat, "binary_cross_entropy", Dataset(rows, validation=rows), {"average": 0.5}),
        (
            flat,
            "mse",
            own,
            {"validation": own, "standardize": True, "augmentation": lambda x: x[::-1]},
        ),
        (
            [nn.Conv(1, 2, 3, padding=1)],
            "cross_entropy",
            Dataset(maps, validation=maps, patch=16),
            {},
        ),
    ]
    for n, (layers, loss, data, options) in enumerate(jobs):
        found, metrics = [], {"level": lambda outputs, _: outputs.mean()}
        for ranks in None, mesh:
            model = copy.deepcopy(nn.Sequential(*layers))
            net = plait.Network(model, loss=loss, optimizer=optim.SGD(1e-3), mesh=ranks)
            out = f"{folder}/{n}-{'all' if ranks else mesh.world.rank}"
            epochs = plait.fit(
                net, data, epochs=2, batch_size=5, metrics=metrics, out=out, **options
            )
            dist.all_reduce(np.zeros(1), group=mesh.world)
            found.append((epochs[-1].validation, plait.load_checkpoint(out).training))
        (one, kept), (many, theirs) = found
        assert (many.samples, many.scores) == (11, pytest.approx(one.scores, 1e-3, 1e-5))
        if not n:
            np.testing.assert_allclose(theirs["sample losses"], kept["sample losses"], 1e-4)


def test_other_tasks_and_pipelines_score_as_on_one_rank(tmp_path):
    on_ranks(2, tags_patches_and_pipelines, str(tmp_path))


def counting_handshakes(has_experts):
    mesh, made, gather = dist.Mesh(ep=1 + has_experts), [], MpiGroup.all_gather
    MpiGroup.all_gather = lambda *arguments: made.append(1) or gather(*arguments)
    layers = [nn.Linear(4, 4), nn.BatchNorm(4)]
    layers += [dist.MixtureOfExperts(4, 4, 2, mesh=mesh)] if has_experts else []
    loss = ("cross_entropy", None) if has_experts else "cross_entropy"
    net = plait.Network(nn.Sequential(*layers), loss=loss, optimizer=optim.SGD(0.1), mesh=mesh)

    def handshakes(call, *counts, label=0):
        count = counts[mesh.world.rank]
        made.clear()
        labels = np.full(count, label)
        call(normal(0, (count, 4)), (labels, None) if has_experts else labels)
        return len(made)

    for call in net.step, net.evaluate:
        # Rank 0 cannot tell that the other's share has changed, and guesses wrong.
        for counts in (4, 4), (4, 3), (4, 4), (4, 0):
            assert handshakes(call, *counts) >= 3
            assert [handshakes(call, *counts) for _ in range(2)] == [1, 1]
    with pytest.raises(plait.InvalidArgument, match=r"label 7|rank 0 has refused"):
        handshakes(net.step, 4, 0, label=7)
    net.optimizer.lr = 0.1 + mesh.world.rank
    with pytest.raises(plait.InvalidArgument, match="the ranks disagree"):
        handshakes(net.step, 4, 0)
    net.optimizer.lr = 0.2
    assert handshakes(net.step, 4, 0) == 1


@pytest.mark.parametrize("has_experts", [False, True])
def test_a_step_like_the_one_before_makes_one_handshake(has_experts):
    on_ranks(2, counting_handshakes, has_experts)


def failing_after_the_handshake():
    mesh = dist.Mesh()
    net = plait.Network(nn.Linear(2, 2), optimizer=optim.SGD(0.1), mesh=mesh)
    net.step(*(batch := (normal(0, (2, 2)), np.arange(2))))
    if mesh.world.rank:
        with mock.patch.object(net.train_state.gradients, "prepare", side_effect=MemoryError):
            with pytest.raises(MemoryError):
                net.step(*batch)
    net.step(*batch)


def test_a_rank_that_fails_to_start_a_step_ends_the_job_at_its_next_call():
    assert (
        "rank 1 has failed to start the step before" in job(2, failing_after_the_handshake).stderr
    )
