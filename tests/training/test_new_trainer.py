"""A new trainer takes one `Loop`, and four calls of `Phases`."""

import pytest
import torch

from qat.training.clock import Progress
from qat.training.loop import Loop
from qat.training.phases import Phases
from qat.training.reading import Randomness, first_batches
from tests.integrations.lightning.support import loader
from tests.training.test_plain_loop import RUNS, assert_same, by_callback, config_of, pretrained

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Trainer(Loop):
    def __init__(self, model, data, epochs):
        self.model, self.data = model, data
        self.now = Progress(0, max_epochs=epochs, epoch_length=len(data))

    def progress(self):
        return self.now

    def randomness(self):
        return Randomness(torch.device("cpu"), [])

    def training_batches(self, count):
        return first_batches(self.data, count)

    def forward_for(self, batches):
        return self.model.loss

    def fit(self, phases):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        phases.begin(self)
        for epoch in range(self.now.max_epochs):
            for index, batch in enumerate(self.data):
                self.now = self.now._replace(epoch=epoch, batch=index)
                phases.before_batch(self)
                optimizer.zero_grad()
                self.model.loss(batch).backward()
                optimizer.step()
                self.now = self.now._replace(step=self.now.step + 1, batch=index + 1)
                phases.after_batch(self)
        phases.end(self)


@pytest.mark.parametrize("run", ["defaults", "re-estimation", "late rounding after a warm-up"])
def test_it_trains_as_the_lightning_callback_does(run):
    config, model, oracle = config_of(*RUNS[run]), pretrained(), pretrained()
    oracle.load_state_dict(model.state_dict())
    Trainer(model, loader(), epochs=2).fit(Phases(config))
    assert_same(model, by_callback(config, model=oracle))
