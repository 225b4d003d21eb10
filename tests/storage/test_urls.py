"""Sources at URLs, served by nginx and by an S3 server."""

import pickle
import random
from unittest.mock import patch

import fsspec
import numpy as np
import pytest
import yaml

from feedline import DataError, StorageError
from feedline.cli import main
from feedline.datamodules import DetectionDataModule, SequenceDataModule
from feedline.storage.cache.items import cache_items
from feedline.storage.fetching.pace import PACE
from feedline.storage.network.web import WebClient
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support import corpora, objects, sources
from support.pictures import KINDS, encoded, picture, shard_members, tar_bytes, write_files, write_kind
from support.served import epoch, fail_a_fifth, http_only, module


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "Arrow"])
@pytest.mark.sampled(7)
def test_batches_equal_the_local_ones_with_a_fifth_of_the_requests_failing(served, kind):
    source = write_kind(kind, served.folder)
    fail_a_fifth(served)
    assert epoch(module(served.url(source), **served.options)) == epoch(module(source))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_local_run_resumes_from_the_url(served, shuffle):
    source = write_kind("shards", served.folder)
    trainer = quiet_trainer(max_steps=9, callbacks=[every_step("run")])
    trainer.fit(unbroken := Probe(), module(source, shuffle=shuffle))
    fail_a_fifth(served)
    data = module(served.url(source), shuffle=shuffle, **served.options)
    quiet_trainer(max_steps=9).fit(resumed := Probe(), data, ckpt_path="run/2.ckpt")
    assert resumed.trained == unbroken.trained[2:]


@pytest.mark.parametrize("kind", sources.KINDS)
def test_other_sources_of_files(served, kind):
    kind, _ = sources.write_source(kind, served.folder)
    assert epoch(kind(train=served.root, **served.options)) == epoch(kind(train=served.folder))


@pytest.mark.parametrize("kind", ["COCO", "Roboflow's YOLO", "VOC", "Parquet", "zipped COCO", "YOLO in a tar"])
@pytest.mark.sampled(12)
def test_images_with_objects(served, kind):
    source = objects.write(kind, objects.scenes(5), served.folder)
    remote = DetectionDataModule(train=served.url(source), **served.options)
    assert epoch(remote) == epoch(DetectionDataModule(train=source))


def test_globs_odd_names_and_paths_into_archives(served):
    names = ["a b/é 100%.png", "a b/x#1?.png", "c&d/[0]+.png"]
    write_files(served.folder, {f"set/{name}": encoded(picture(n)) for n, name in enumerate(names)})
    write_kind("zip", served.folder)
    for source in ("set", "set/*/*.png", "**/*1*.png", "set.zip/set"):
        assert epoch(module(f"{served.root}/{source}", **served.options)) == epoch(module(f"{served.folder}/{source}"))
    with pytest.raises(DataError, match=f"no file or folder at {served.root}/nothing"):
        module(f"{served.root}/nothing", **served.options).setup()


def test_any_of_fsspecs_file_systems(tmp_path):
    source, memory = write_kind("zip", tmp_path), fsspec.filesystem("memory")
    memory.put(str(tmp_path), root := f"memory://{tmp_path.name}", recursive=True)
    data = module(f"{root}/set.zip")
    assert epoch(data) == epoch(module(source)) == epoch(module(f"file://{source}"))
    memory.pipe(f"{root}/set.zip", source.read_bytes())
    with pytest.raises(StorageError, match="set.zip: it has been replaced"):
        epoch(data)


def uses_pythons_generator(image):
    return image.rotate(random.randrange(90))


@pytest.mark.sampled(2)
def test_worker_processes_and_pickles(served):
    source = write_kind("shards", served.folder)
    options = {"augment": uses_pythons_generator, "num_workers": 2}
    data = module(served.url(source), **options, **served.options)
    assert epoch(data) == epoch(module(source, **options))
    assert plain(pickle.loads(pickle.dumps(data.dataset("train")))[3]) == plain(data.dataset("train")[3])
    data.teardown()


def large_shard(served, count=60):
    members = {
        name: each + bytes(100_000) if "png" in name else each for name, each in shard_members(range(count)).items()
    }
    return write_files(served.folder, {"a.tar": tar_bytes(members), "b.tar": tar_bytes(members)}) / "{a,b}.tar"


def test_shards_are_scanned_once_and_never_copied(served, tmp_path):
    options = {"cache_dir": tmp_path / "cache", **served.options}
    module(url := served.url(large_shard(served, 200)), **options).setup()
    size, first = sum(file.stat().st_size for file in served.folder.iterdir()), served.bytes_sent()
    module(url, **options).setup()
    assert first < 1.4 * size and served.bytes_sent() - first < 0.3 * size  # 64 of the 400 samples are probed
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/*")) < size / 100
    assert [(item.kind, item.source) for item in cache_items(tmp_path / "cache")] == [
        ("index", f"{served.root}/a.tar and 1 more shard(s)")
    ]


@pytest.mark.sampled(2)
def test_blocks_and_neighbours_take_few_requests(served):
    url, requests = served.url(large_shard(served)), {}
    for shuffle in (True, False, "blocks"):
        (data := module(url, shuffle=shuffle, batch_size=12, **served.options)).setup()
        served.proxy.log.clear()
        assert sorted(index for batch in data.train_dataloader() for index in batch["index"].tolist()) == [*range(120)]
        requests[shuffle] = len(served.proxy.log)
        assert served.bytes_sent() < 1.1 * 120 * 103_000
    assert requests[True] > 80 and (requests[False], requests["blocks"]) == (10, 4)


@http_only
def test_the_first_batch_is_asked_for_at_once_however_quick_the_latest_reads_were(served):
    source, together = write_kind("class folders", served.folder), []
    loader = module(served.url(source), num_workers=0, **served.options).train_dataloader()
    while PACE.is_slow():
        pass
    read = WebClient.read
    with patch.object(WebClient, "read", lambda client, reads: together.append(len(reads)) or read(client, reads)):
        next(iter(loader))
    assert together[0] > 1


@pytest.mark.parametrize("layout", corpora.LAYOUTS)
@pytest.mark.sampled(5)
def test_speech_equals_the_local_corpus_with_a_fifth_of_the_requests_failing(served, layout):
    source = corpora.write_corpus(layout, served.folder)
    fail_a_fifth(served)
    remote = SequenceDataModule(train=served.url(source), pack=False, **served.options)
    assert epoch(remote) == epoch(SequenceDataModule(train=source))


def test_a_segment_of_a_remote_recording_is_fetched_alone(served):
    samples = np.random.default_rng(0).integers(-9999, 9999, (8000 * 600, 1), np.int16)
    rows = [{"audio_filepath": served.url(served.folder / "long.wav"), "offset": 500, "duration": 1}]
    write_files(served.folder, {"long.wav": corpora.encoded(samples), "m.json": corpora.lines(rows)})
    data = SequenceDataModule(train=served.folder / "m.json", audio_root=served.root, pack=False, **served.options)
    assert np.array_equal(corpora.clips_of(corpora.whole(data))[0], samples[4_000_000:4_008_000])
    assert served.bytes_sent() < samples.nbytes / 8


@pytest.mark.parametrize("layout", ["LibriSpeech", "NeMo", "Kaldi", "shards", "Parquet"])
@pytest.mark.sampled(3)
def test_inspect_knows_remote_speech(served, layout, capsys):
    url = served.url(corpora.write_corpus(layout, served.folder))
    assert main(["inspect", url, "--storage_options", yaml.safe_dump(served.options.get("storage_options", {}))]) == 0
    assert "utterances: 16, " in capsys.readouterr().out
