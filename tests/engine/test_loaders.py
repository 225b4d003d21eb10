import _thread
import pickle
import random
import signal
import time
import warnings
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything

from feedline import ConfigError
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.kernels.memory import MemoryPool
from feedline.testing import plain
from feedline.testing.probe import quiet_trainer
from feedline.util.threads import map_on_threads
from support.training import Recorder, builder_threads


def contents(batches):
    return [(batch["index"].tolist(), batch["image"].numpy().tobytes()) for batch in batches]


def add_noise(batch, generator):
    return batch | {"image": batch["image"] + torch.rand(batch["image"].shape, generator=generator)}


@pytest.mark.parametrize("options", [{}, {"replacement": True}, {"transform": add_noise}, {"resize": 12, "crop": 9}])
def test_batches_are_bit_identical_for_any_worker_count(module, options):
    loaders = [module(num_workers=workers, **options).train_dataloader() for workers in (0, 1, 4)]
    runs = [[contents(loader) for _ in range(3)] for loader in loaders]
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1] != runs[0][2]


def test_each_pass_holds_each_sample_once_and_len_is_true(module):
    data = module()
    for _ in range(3):
        loader = data.train_dataloader()
        batches = list(loader)
        assert len(batches) == len(loader) == 6
        assert sorted(torch.cat([batch["index"] for batch in batches]).tolist()) == list(range(22))
        assert all(list(batch) == ["index", "image", "label"] for batch in batches)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 4}])
def test_an_unfinished_epoch_restarts_and_a_counted_one_is_finished(module, options):
    reference = module(**options).train_dataloader()
    expected = [contents(reference) for _ in range(2)]
    loader = module(**options).train_dataloader()
    assert contents(islice(loader, 2)) == expected[0][:2]
    assert contents(islice(loader, len(loader))) == expected[0]
    assert contents(loader) == expected[1]


def test_steps_per_epoch_cuts_the_same_stream_elsewhere(module):
    passes, epochs = module().train_dataloader(), module(steps_per_epoch=4).train_dataloader()
    assert contents([*epochs, *epochs, *epochs]) == contents([*passes, *passes])


def test_a_plain_loop_resumes_from_a_state_dict(module):
    first, second = module(), module(num_workers=0)
    batches = iter(first.train_dataloader())
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    assert contents(second.train_dataloader()) == contents(batches)
    assert contents(second.train_dataloader()) == contents(first.train_dataloader())


def test_the_seed_follows_seed_everything_else_zero(module):
    assert contents(module().train_dataloader()) == contents(module(seed=0).train_dataloader())
    seed_everything(5)
    assert contents(module().train_dataloader()) == contents(module(seed=5).train_dataloader())
    assert contents(module().train_dataloader()) != contents(module(seed=0).train_dataloader())


def test_no_global_generator_is_touched(module):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    list(module(transform=add_noise, val_fraction=0.2).train_dataloader())
    assert states() == before


def test_evaluation_is_in_stored_order_and_never_transformed(module, database):
    loader = module(val=database, transform=add_noise, eval_batch_size=10).val_dataloader()
    next(iter(loader))
    unchanged = module(pad=0, mirror=False, shuffle=False, batch_size=10).train_dataloader()
    assert contents(loader) == contents(unchanged)
    assert len(loader) == 3


def test_a_transform_must_return_the_batch(module):
    with pytest.raises(ConfigError, match="returned a tuple"):
        module(transform=lambda *both: both).batch("train", [0], augment=True)


def test_as_tuple(module):
    image, label = next(iter(module(as_tuple=["image", "label"]).train_dataloader()))
    batch = next(iter(module().train_dataloader()))
    assert torch.equal(image, batch["image"]) and torch.equal(label, batch["label"])
    with pytest.raises(ConfigError, match=r"\['target'\].*'label'"):
        next(iter(module(as_tuple=["target"]).train_dataloader()))


def test_a_used_module_pickles_and_continues(module):
    data = module(val_fraction=0.2)
    list(data.train_dataloader())
    assert contents(pickle.loads(pickle.dumps(data)).train_dataloader()) == contents(data.train_dataloader())


def test_kept_batches_and_views_are_never_overwritten(module):
    loader = module(num_workers=2).train_dataloader()
    kept = [(batch["image"][1:].numpy(), batch["image"][1:].clone()) for batch in loader]
    for _ in range(5):
        list(loader)
    assert all(np.array_equal(view, copy) for view, copy in kept)


def test_memory_is_reused_only_once_nothing_refers_to_it():
    pool, shape = MemoryPool(), ((4, 4), np.dtype("float32"))
    view = pool.empty(*shape)[0].detach()
    address, other = view.data_ptr(), pool.empty(*shape)
    assert other.data_ptr() != address and address % 64 == 0
    del view
    assert pool.empty(*shape).data_ptr() == address


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_results_come_in_order_and_an_error_at_its_turn(workers):
    def build(job):
        time.sleep(0.002 * (job % 17 == 0))
        return 1 / (job - 90)

    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(map_on_threads(build, range(200), workers))
    assert results == [1 / (job - 90) for job in range(90)]
    assert not builder_threads()


def test_threads_start_at_the_first_batch_and_a_break_ends_them(module, monkeypatch):
    monkeypatch.setattr(ImageDataset, "is_one_kernel", lambda *_: True)
    loader = module(num_workers=3).train_dataloader()
    unused = iter(loader)
    assert unused and not builder_threads()
    for _ in loader:
        assert builder_threads()
        break
    assert not builder_threads()


def test_ctrl_c_in_a_plain_loop_leaves_no_thread(module, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with pytest.raises(KeyboardInterrupt):
        for _ in module(num_workers=3).train_dataloader():
            _thread.interrupt_main()
            time.sleep(1)
    assert not builder_threads()


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end"])
def test_ctrl_c_under_a_trainer_leaves_no_thread(module, hook, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave SIGINT ignored
    callback = type("Interrupt", (Callback,), {hook: interrupt})()
    trainer = quiet_trainer(max_epochs=1, val_check_interval=1, num_sanity_val_steps=0, callbacks=[callback])
    with pytest.raises(SystemExit):
        trainer.fit(Recorder(), module(num_workers=2, val_fraction=0.5))
    assert not builder_threads()


def test_an_error_on_a_builder_thread_reaches_fit(module):
    def fail(batch, generator):
        raise LookupError("from the builder")

    with pytest.raises(LookupError, match="from the builder"):
        quiet_trainer(max_epochs=1).fit(Recorder(), module(num_workers=2, transform=fail))
    assert not builder_threads()


@pytest.mark.parametrize("role", ["train", "val"])
def test_a_loader_does_not_reach_back_into_its_module(module, role):
    data, twin = (module(val_fraction=0.5, as_tuple=["index", "image"], resident=True) for _ in range(2))
    loader, watched = getattr(data, f"{role}_dataloader")(), weakref.ref(data)
    del data
    assert watched() is None
    assert plain(list(loader)) == plain(list(getattr(twin, f"{role}_dataloader")()))


@pytest.mark.parametrize("has_step", [True, False])
def test_a_fit_with_no_validation_set_is_as_quiet_as_in_plain_lightning(module, has_step):
    class NoStep(Recorder):
        validation_step = LightningModule.validation_step

    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*(val_dataloader|Total length)")
        quiet_trainer(max_steps=1).fit(Recorder() if has_step else NoStep(), module())
    assert [str(each.message)[:30] for each in caught] == ["You defined a `validation_step"] * has_step
