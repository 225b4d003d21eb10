import json
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from feedline.datamodule import DataModule
from feedline.datamodules import CombinedDataModule
from feedline.errors import ConfigError
from feedline.testing.probe import Probe, digest, every_step, fit_and_validate_as_rank, plain, quiet_trainer, sample_ids
from feedline.testing.processors import check_processor, checkpoint_of
from feedline.testing.ranks import on_two_ranks

Make = Callable[..., DataModule]

BATCH_SIZE = 4


class DataModuleContract:
    """Subclass it under a name that starts with `Test`, set `module`, and write `arguments`."""

    module: type[DataModule]
    """The class under test. Child processes import it and its dataset, so define them in an importable file."""
    start_method = "spawn"
    annotated_keys: tuple[str, ...] = ()
    """The keys of your own that a processor leaves out or empty, as only stored annotations could fill them."""

    def arguments(self, folder: Path) -> dict[str, Any]:
        """Write small data into the folder, and return the arguments that serve it.

        They must give `train` with over 12 samples, one `val` set with at least 2, and one `predict` set.
        """
        raise NotImplementedError

    def expected(self, index: int) -> dict[str, Any] | None:
        """Some of the values of the unaugmented sample with this `index` in the `predict` set, as you wrote them.

        Without this, the suite can only compare the module with itself.
        """
        return None

    def raw_sample(self, data: DataModule, place: int) -> Any:
        """What the processor takes for the sample at this place of `predict`. By default, its file's bytes."""
        if data.schema is None:
            pytest.skip("raw_sample(data, place) is not written")
        (position,) = data.dataset("predict").stored_positions(np.array([place]))
        files, row = data.records("predict").main.locate(int(position))
        return bytes(files.read(row))

    def without_validation(self, given: dict[str, Any]) -> dict[str, Any]:
        """The changes to the given arguments that take the validation set away."""
        return {name: None for name in ("val", "val_fraction") if name in given}

    @pytest.fixture
    def undivided(self, make: Make, given: dict[str, Any]) -> Make:
        return partial(make, **self.without_validation(given))

    @pytest.fixture
    def given(self, tmp_path: Path) -> dict[str, Any]:
        folder = tmp_path / "data"
        folder.mkdir()
        return self.arguments(folder) | {"cache_dir": tmp_path / "cache", "batch_size": BATCH_SIZE, "num_workers": 0}

    @pytest.fixture
    def make(self, given: dict[str, Any]) -> Make:
        return lambda **options: self.module(**given | options)

    def test_a_pass_holds_each_sample_once_and_len_is_true(self, make: Make) -> None:
        data = make()
        for split in ("train", "val", "predict"):
            loader = getattr(data, f"{split}_dataloader")()
            for _ in range(2):
                batches = list(loader)
                assert len(batches) == len(loader)
                assert sorted(_ids(batches)) == sorted(set(_stored_ids(data, split)))
                assert len(_ids(batches)) == len(data.dataset(split))

    def test_batches_are_dicts_with_index_first_and_one_item_a_sample(self, make: Make) -> None:
        first_two = islice(make().train_dataloader(), 2)  # buckets may put the short batch first
        batch = max(first_two, key=lambda each: len(each["index"]))
        assert next(iter(batch)) == "index" and batch["index"].dtype == torch.int64
        assert {len(values) for values in batch.values()} == {BATCH_SIZE}

    def test_samples_hold_what_was_stored(self, make: Make) -> None:
        loader: Any = make().predict_dataloader()
        for batch in loader:
            for row, index in enumerate(batch["index"].tolist()):
                expected = self.expected(index)
                if expected is None:
                    pytest.skip("expected(index) is not written")
                for key, value in expected.items():
                    found = batch[key][row]
                    if isinstance(found, torch.Tensor):
                        torch.testing.assert_close(found, torch.as_tensor(value), check_dtype=False)
                    else:
                        assert found == value

    def test_passes_differ_and_evaluation_does_not(self, make: Make) -> None:
        data = make()
        train, val = data.train_dataloader(), data.val_dataloader()
        assert _ids(train) != _ids(train)
        assert _digests(val) == _digests(val) == _digests(make(seed=5).val_dataloader())

    def test_a_partial_pass_leaves_a_clean_start(self, make: Make) -> None:
        for name in ("train_dataloader", "val_dataloader"):
            loader = getattr(make(num_workers=2), name)()
            next(iter(loader))
            assert _digests(loader) == _digests(getattr(make(), name)())

    def test_the_worker_count_changes_nothing_and_kept_batches_stay(self, make: Make) -> None:
        expected = _digests(chain(*[make().train_dataloader()] * 2))
        for workers in (1, 3):
            assert _digests(list(chain(*[make(num_workers=workers).train_dataloader()] * 2))) == expected

    def test_collated_samples_equal_the_fast_batch(self, make: Make) -> None:
        data = make()
        for split in ("train", "val"):
            samples = data.dataset(split)
            indices = [len(samples) - 1, 0, 1, 0]
            assert plain(data.collate_fn([samples[index] for index in indices])) == plain(data.batch(split, indices))

    def test_a_used_dataset_serves_a_new_process(self, make: Make) -> None:
        data = make()
        expected = plain(data.batch("train", range(BATCH_SIZE)))
        options: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": self.start_method}
        loader = torch.utils.data.DataLoader(data.dataset("train"), BATCH_SIZE, collate_fn=data.collate_fn, **options)
        assert plain(next(iter(loader))) == expected

    def test_a_resume_is_exact(self, make: Make, tmp_path: Path) -> None:
        epoch = len(make().train_dataloader())
        unbroken = Probe()
        quiet_trainer(max_steps=epoch + 3, callbacks=[every_step(tmp_path / "run")]).fit(unbroken, make())
        for step in (1, epoch, epoch + 1):
            probe = Probe()
            quiet_trainer(max_steps=epoch + 3).fit(probe, make(num_workers=2), ckpt_path=tmp_path / f"run/{step}.ckpt")
            assert probe.trained == unbroken.trained[step:] and torch.equal(probe.weight, unbroken.weight)

    def test_a_resume_in_another_order_is_refused(self, make: Make, tmp_path: Path) -> None:
        quiet_trainer(max_steps=1, callbacks=[every_step(tmp_path / "run")]).fit(Probe(), make())
        for name, value in {"seed": 99, "shuffle": False, "replacement": True}.items():
            with pytest.raises(ConfigError, match=name):
                quiet_trainer(max_steps=2).fit(Probe(), make(**{name: value}), ckpt_path=tmp_path / "run/1.ckpt")

    @pytest.fixture
    def field(self, make: Make) -> str:
        """The one with the fewest values, but at least two."""
        train = make().dataset("train")
        counts = {name: len(set(train.field(name).tolist())) for name in train.dataset.sample_fields()}
        varied = [name for name, count in counts.items() if count > 1]
        if not varied:
            pytest.skip("the samples have no field that varies")
        return min(varied, key=counts.__getitem__)

    def test_fields_agree_with_batches(self, make: Make) -> None:
        data = make()
        train = data.dataset("train")
        batch = data.batch("train", range(len(train)))
        for name in train.dataset.sample_fields():
            values = data.field("train", name).tolist()
            assert len(values) == len(train)
            if isinstance(batch.get(name), list) or getattr(batch.get(name), "ndim", 0) == 1:
                assert values == np.asarray(batch[name]).tolist()
        with pytest.raises(ConfigError, match="no field 'absent'"):
            data.field("train", "absent")

    def test_a_subset_narrows_training_alone(self, make: Make) -> None:
        whole, part = make(), make(subset=6)
        ids = _ids(part.train_dataloader())
        assert len(set(ids)) == 6 and set(ids) < set(_stored_ids(whole, "train"))
        assert _digests(part.val_dataloader()) == _digests(whole.val_dataloader())
        assert _stored_ids(make(subset=[1, 12]), "train") == _stored_ids(whole, "train")[1:13:11]

    def test_folds_share_no_sample_with_their_training_splits(self, undivided: Make) -> None:
        folds = [undivided(fold=(number, 2)) for number in range(2)]
        first, second = (_stored_ids(data, "val") for data in folds)
        assert first == _stored_ids(folds[1], "train") and second == _stored_ids(folds[0], "train")
        assert not set(first) & set(second)

    @pytest.mark.parametrize("argument", ["group_by", "stratify"])
    def test_groups_stay_on_one_side_and_strata_on_both(self, undivided: Make, field: str, argument: str) -> None:
        try:
            data = undivided(fold=(0, 2), **{argument: field})
            train, val = (set(data.dataset(split).field(field).tolist()) for split in ("train", "val"))
        except ConfigError as error:  # as where a field varies within an episode, which is held out whole
            pytest.skip(str(error))
        assert train == val if argument == "stratify" else not train & val

    def test_balance_draws_each_value_equally_often_and_resumes(self, make: Make, field: str, tmp_path: Path) -> None:
        data = make(balance=field)
        values = dict(zip(_stored_ids(data, "train"), data.dataset("train").field(field).tolist(), strict=True))
        drawn = Counter(values[each] for each in _ids(chain(*[data.train_dataloader()] * 60)))
        assert drawn.total() == 60 * len(values) and len(drawn) == len(set(values.values()))
        assert list(drawn.values()) == pytest.approx([drawn.total() / len(drawn)] * len(drawn), rel=0.25)
        unbroken = Probe()
        quiet_trainer(max_steps=6, callbacks=[every_step(tmp_path / "run")]).fit(unbroken, make(balance=field))
        probe = Probe()
        quiet_trainer(max_steps=6).fit(probe, make(balance=field), ckpt_path=tmp_path / "run/2.ckpt")
        assert probe.trained == unbroken.trained[2:]
        with pytest.raises(ConfigError, match="balance"):
            quiet_trainer(max_steps=6).fit(Probe(), make(), ckpt_path=tmp_path / "run/2.ckpt")

    def test_a_sample_of_weight_zero_is_never_drawn(self, undivided: Make) -> None:
        whole = undivided()
        ids = _stored_ids(whole, "train")
        weights = np.zeros(len(whole.dataset("train").dataset))
        weights[whole.dataset("train").stored_positions(np.array([0, len(ids) - 1]))] = 1
        assert set(_ids(undivided(weights=weights).train_dataloader())) == {ids[0], ids[-1]}

    def test_transforms_repeat_for_any_worker_count(self, make: Make) -> None:
        def served(workers: int) -> list[str]:
            data = make(transform=_add_noise, eval_transform=_add_noise, num_workers=workers)
            batches = [*chain(*[data.train_dataloader()] * 5), *data.val_dataloader()]
            assert all("noise" in batch for batch in batches)
            return _digests(batches)

        assert served(0) == served(2)

    def test_a_checkpoint_loads_weights_only_and_rebuilds_the_module(
        self, make: Make, given: dict[str, Any], tmp_path: Path
    ) -> None:
        probe = Probe()
        quiet_trainer(max_steps=2, callbacks=[every_step(tmp_path / "run")]).fit(probe, make())
        saved = torch.load(tmp_path / "run/1.ckpt", weights_only=True)[DataModule.CHECKPOINT_HYPER_PARAMS_KEY]
        unsaved = {name: value for name, value in given.items() if name not in saved}
        data = self.module.load_from_checkpoint(tmp_path / "run/1.ckpt", **unsaved)
        assert "batch_size" in saved and digest(next(iter(data.train_dataloader()))) == probe.trained[1]

    def test_the_processor_equals_evaluation_where_the_data_is_gone(self, make: Make, tmp_path: Path) -> None:
        data: Any = make()
        is_mixture = isinstance(data, CombinedDataModule)
        module = data.members[0].module if is_mixture else data
        if module.processor_class is None:
            pytest.skip("it has no processor")
        checkpoint = checkpoint_of(data, tmp_path / "run.ckpt")
        own = data.processor(0) if is_mixture else data.processor()
        places = [place for place, (source, _) in enumerate(_stored_ids(data, "predict")) if source == 0]
        samples = {place: self.raw_sample(data, place) for place in (places[0], places[-1])}
        processor = check_processor(
            data,
            samples,
            split="predict",
            ignored=self.annotated_keys,
            gone=[path for path in (tmp_path / "data", tmp_path / "cache") if path.exists()],
            checkpoint=checkpoint,
            source=0 if is_mixture else None,
            start_method=self.start_method,
            **{name: given for name, given in own.given.items() if given is not None},
        )
        assert json.loads(json.dumps(processor.to_dict(), allow_nan=False)) == own.to_dict()
        labels = data.batch("val", [0, 1]).get("label")
        if data.classes and isinstance(labels, torch.Tensor) and labels.ndim == 1:
            assert processor.restore("label", labels) == [data.classes[label] for label in labels]

    def test_the_trainers_debugging_flags(self, make: Make) -> None:
        probe = Probe()
        quiet_trainer(fast_dev_run=True).fit(probe, make(eval_batch_size=1))
        assert (len(probe.trained), len(probe.evaluated_ids)) == (1, 1)
        probe = Probe()
        quiet_trainer(overfit_batches=2, max_epochs=2).fit(probe, make())
        assert len(set(probe.trained)) == 2 and probe.trained[:2] == probe.trained[2:]
        limits = {"limit_train_batches": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0}
        probe = Probe()
        quiet_trainer(max_epochs=2, **limits).fit(probe, make(eval_batch_size=1))
        assert probe.trained == _digests(make().train_dataloader())[:4] and len(probe.evaluated_ids) == 2

    def test_predict_keeps_the_stored_order(self, make: Make) -> None:
        data = make()
        predictions: Any = quiet_trainer().predict(Probe(), data)
        assert list(map(tuple, chain(*predictions))) == _stored_ids(data, "predict")

    def test_two_ranks_share_the_steps_of_one_process(self, make: Make, tmp_path: Path) -> None:
        data = make(batch_size=BATCH_SIZE // 2)
        data.setup()
        first, second = on_two_ranks(
            partial(fit_and_validate_as_rank, data, tmp_path / "run", 3), self.start_method, tmp_path
        )
        single = Probe()
        quiet_trainer(max_steps=3, limit_val_batches=0).fit(single, make())
        assert [sorted(a + b) for a, b in zip(first[0], second[0], strict=True)] == list(
            map(sorted, single.trained_ids)
        )
        resumed = Probe()
        quiet_trainer(max_steps=3, limit_val_batches=0).fit(resumed, make(), ckpt_path=tmp_path / "run/1.ckpt")
        assert resumed.trained == single.trained[1:]
        [metrics] = quiet_trainer().validate(single, make(), verbose=False)
        assert sorted(first[1] + second[1]) == sorted(single.evaluated_ids)
        assert first[2] == second[2] == pytest.approx(metrics["mean_index"])


def _add_noise(batch: dict[str, Any]) -> dict[str, Any]:
    return batch | {"noise": torch.rand(len(batch["index"]))}


def _ids(batches: Iterable[Any]) -> list[tuple[int, int]]:
    return [each for batch in batches for each in sample_ids(batch)]


def _digests(batches: Iterable[Any]) -> list[str]:
    return list(map(digest, batches))


def _stored_ids(data: DataModule, split: str) -> list[tuple[int, int]]:
    return _ids(data.batch(split, [index]) for index in range(len(data.dataset(split))))
