import copy
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat import capture
from qat.config import get_config
from qat.simulation.core import simulation_of
from tests.backends.oracle import needs_gpu
from tests.simulation.test_fast_training import CONFIGS, Net, images, mlp, prepared


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one for each graph that is replayed."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return seen


def test_capture_needs_a_gpu():
    with pytest.raises(qat.QatError, match="one GPU, but it is on: cpu"):
        capture.enable(nn.Linear(2, 2))


@needs_gpu
@pytest.mark.parametrize("config", ["observed", "per tensor", "tokens"])
@pytest.mark.parametrize("autocast", [False, True])
def test_trains_to_the_same_state_as_eager(replays, config, autocast):
    eager = prepared(CONFIGS[config]())
    captured = copy.deepcopy(eager)
    capture.enable(captured)
    batches = [images(3 if number % 7 == 6 else 8) for number in range(28)]
    for model in (eager, captured):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for number, x in enumerate(batches):
            with torch.autocast("cuda", torch.bfloat16, autocast):
                model(x).float().square().mean().backward()
            if number % 2:  # gradients accumulate over two batches
                optimizer.step()
                optimizer.zero_grad()
                qat.step(model)
            if number == 10:
                with torch.no_grad():
                    model.eval()(x * 100)
                model.train()
            if number == 15:
                simulation_of(model).frozen = True
            if number == 21:
                model.stem[1].eval()
    assert len(replays) >= 2 * 14
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=0, atol=0)


@needs_gpu
def test_learned_ranges_get_their_gradients(replays):
    eager = prepared(CONFIGS["learned"]())
    captured = copy.deepcopy(eager)
    capture.enable(captured)
    for x in [images() for _ in range(5)]:
        losses = [model(x).square().sum() for model in (eager, captured)]
        torch.autograd.backward(losses)
    assert len(replays) == 6
    torch.testing.assert_close(
        *(dict(simulation_of(m).state.named_buffers()) for m in (captured, eager)), rtol=1e-3, atol=1e-3
    )


@needs_gpu
def test_two_calls_before_one_backward_pass_and_dropout(replays):
    x = torch.randn(16, 8, device="cuda")
    eager = qat.prepare(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).cuda(), "a8w8", (x,))
    captured = copy.deepcopy(qat.calibrate(eager, [x]))
    capture.enable(captured)
    results = []
    for model in (eager, captured):
        torch.manual_seed(1)
        given = x.clone().requires_grad_()
        for _ in range(4):
            F.mse_loss(model(given), model(given.flip(0))).backward()
        results.append([given.grad, *(parameter.grad for parameter in model.parameters())])
    assert replays
    torch.testing.assert_close(*results)


@needs_gpu
def test_a_second_backward_pass_raises(replays):
    model, x = mlp(2)
    capture.enable(model)
    for _ in range(3):
        loss = model(x).sum()
        loss.backward(retain_graph=True)
    with pytest.raises(qat.QatError, match="only once"):
        loss.backward()
    capture.disable(model)
    model(x).sum().backward()
    assert len(replays) == 2


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(8, 8, device="cuda")
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@needs_gpu
def test_a_forward_with_side_effects_stays_eager_and_says_so(replays):
    x = torch.randn(4, 8, device="cuda")
    model = qat.calibrate(qat.prepare(Counting(), "a8w8", (x,)), [x])
    capture.enable(model)
    model.calls = 0
    with pytest.warns(qat.QatWarning, match="changes an attribute"):
        for _ in range(5):
            model(x).sum().backward()
    assert (model.calls, replays) == (5, [])


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@needs_gpu
def test_a_forward_that_reads_the_device_raises_and_leaves_the_model_usable():
    x = torch.ones(4, 8, device="cuda")
    model = qat.calibrate(qat.prepare(Branching(8, 8, device="cuda"), "a8w8", (x,)), [x])
    capture.enable(model)
    weight = model.weight
    with pytest.raises(qat.QatError, match="cannot be captured"):
        for _ in range(3):
            expected = model(x)
    capture.disable(model)
    assert model.weight is weight
    assert torch.equal(model(x), expected)
    assert torch.rand(2, device="cuda").isfinite().all()


@needs_gpu
@pytest.mark.parametrize("obstacle", ["capturing it failed", "may lack the memory"])
def test_an_optional_capture_gives_way_and_says_why(monkeypatch, replays, obstacle):
    x = torch.randn(4, 8, device="cuda")
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Branching(8, 8)).cuda()
    eager = qat.calibrate(qat.prepare(net, "a4w4", (x,)), [x])
    optional = copy.deepcopy(eager)
    capture.enable(optional, optional=True)
    if "memory" in obstacle:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    with pytest.warns(qat.QatWarning, match=obstacle):
        for model in 5 * (eager, optional):
            model(x).square().sum().backward()
            qat.step(model)
    assert not replays
    torch.testing.assert_close(optional.state_dict(), eager.state_dict())
    torch.testing.assert_close([p.grad for p in optional.parameters()], [p.grad for p in eager.parameters()])


@needs_gpu
def test_passes_that_train_in_float_are_replayed_in_float(replays):
    x = torch.randn(4, 32, device="cuda")
    plain = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)).cuda()
    config = qat.get_config("w4g32", overrides=["methods.rounding=nearest"])
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), config, (x,)), [x])
    quantized = model(x).detach()
    capture.enable(model)
    for in_float, expected in ((True, plain(x)), (False, quantized)):
        simulation_of(model).trains_in_float = in_float
        replays.clear()
        for _ in range(4):
            (y := model(x)).sum().backward()
            assert torch.equal(y, expected)
        assert len(replays) == 4


@needs_gpu
@pytest.mark.parametrize(("width", "switch", "told"), [(8, False, 1), (8192, False, 0), (8, "auto", 0)])
def test_the_callback_says_once_that_the_host_is_the_bound(caplog, replays, width, switch, told):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width))

        def training_step(self, x):
            time.sleep(0.02 if width == 8 else 0)  # so that any host is far slower than a wait for its GPU
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        devices=1, max_epochs=1, callbacks=[qat.QuantizationAwareTraining("a8w8", capture=switch)], **quiet
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(60, width, 8), batch_size=None))
    assert caplog.text.count("bound by the host") == told
    assert bool(replays) == bool(switch)


@needs_gpu
def test_the_callbacks_switch_survives_the_schedule(replays):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x):
            loss = self.net(x).float().square().mean()
            self.log("loss", loss)
            return loss

        def validation_step(self, x):
            self.net(x)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    loader = torch.utils.data.DataLoader(images(75, "cpu"), batch_size=8)
    schedule = ["schedule.start=0.1", "schedule.freeze_ranges=0.5", "schedule.freeze_batchnorm=0.75"]
    states = []
    for switch in (False, True):
        torch.manual_seed(0)
        task, callback = Task(), qat.QuantizationAwareTraining(get_config("a8w8", overrides=schedule), capture=switch)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(devices=1, max_epochs=4, precision="bf16-mixed", callbacks=[callback], **quiet)
        trainer.fit(task, loader, loader)
        states.append(task.state_dict())
    assert len(replays) >= 2 * 20
    torch.testing.assert_close(*states, rtol=0, atol=0)
