"""Fails when a private Lightning name that we rely on has moved."""

import ast
import inspect
from pathlib import Path

import lightning as L
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies.launchers import multiprocessing
from torch.utils.data import SequentialSampler

import qat
from qat.integrations.lightning import private
from tests.integrations.lightning.support import Classifier, fit, loader


def attributes(source):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]


def test_every_name_that_the_file_spells_exists():
    found = set()

    class Looks(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            loop = trainer.fit_loop.epoch_loop
            owners = [trainer, module, trainer.strategy, trainer.precision_plugin, trainer._logger_connector]
            owners += [trainer.fit_loop, loop, loop.val_loop, loop.batch_progress, loop.batch_progress.total]
            owners += [private.combined_train_loader(trainer), WeightAveraging(), wrapper, wrapper.dataset]
            owners += [trainer._signal_connector, private.torch_private]
            owners += [multiprocessing._MultiProcessingLauncher, multiprocessing._WorkerOutput, private.functools]
            found.update(*map(dir, owners))
            assert private.LOGGERS in vars(trainer)

    wrapper = DistributedSamplerWrapper(SequentialSampler(range(4)), num_replicas=2, rank=0)
    fit(Classifier(), Looks(), max_steps=1)
    names = {node.attr for node in attributes(inspect.getsource(private))}
    assert len(names) > 30
    assert names <= found
    assert isinstance(private.own_sampler(wrapper), SequentialSampler)
    assert private.averaged_model(StochasticWeightAveraging(0.1)) is None


def test_the_loop_shows_its_place_and_its_data():
    places, train, val = [], loader(24), loader(8)

    class Looks(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            places.append((private.batches_begun(trainer), *private.place(trainer)))
            assert private.combined_train_loader(trainer).flattened == [train]
            assert private.combined_val_loader(trainer).flattened == [val]
            assert {"iterator", "batches"} <= vars(private.fetcher(trainer)).keys()
            source = private.train_source(trainer)
            assert source.is_defined() and source.instance is source.dataloader() is train

    fit(Classifier(), Looks(), train=train, val=val, val_check_interval=2)
    assert places == [(1, True, False, False), (2, True, True, False), (3, True, False, True)]


def test_no_other_file_reaches_into_lightning():
    owners = ("trainer", "strategy", "module", "callback", "loop")
    for path in Path(qat.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "from lightning" in source and path != Path(private.__file__):
            for node in attributes(source):
                is_private = node.attr.startswith("_") and not node.attr.endswith("__")
                reaches_in = is_private and ast.unparse(node.value).endswith(owners)
                assert not reaches_in and node.attr != "fit_loop", f"{path}: {ast.unparse(node)}"
