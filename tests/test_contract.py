"""The contract, over every DataModule."""

import itertools
import pickle

import numpy as np
import pytest
import soundfile
import torch
from torchvision.transforms import v2

from feedline import datamodules
from feedline.datamodules.scenes import generate_configurations, generate_scenes, write_scenes
from feedline.testing import DataModuleContract, plain
from feedline.tokenizers import load_tokenizer
from support import corpora, objects, raw_samples, robots, shapes, speech, texts, trajectories, videos
from support.episodes import write_root
from support.lmdbs import random_images, write_datums
from support.pictures import KINDS, picture, write_kind
from support.speech import noises

QUICK_KINDS = ("class folders", "zip", "shards", "Parquet")
QUICK_TRAJECTORIES = ("LeRobot v3.0 video", False)
ENGINE_ONLY = (
    "test_a_partial_pass_leaves_a_clean_start",
    "test_a_resume_in_another_order_is_refused",
    "test_a_subset_narrows_training_alone",
    "test_balance_draws_each_value_equally_often_and_resumes",
    "test_a_sample_of_weight_zero_is_never_drawn",
    "test_transforms_repeat_for_any_worker_count",
    "test_the_processor_equals_evaluation_where_the_data_is_gone",  # tests/serving has quick ones for each source
    "test_the_trainers_debugging_flags",
    "test_predict_keeps_the_stored_order",
    "test_two_ranks_share_the_steps_of_one_process",
)
"""The tests of code that all sources share. `make test` runs them on two sources, and `make test-slow` on the rest."""


def everywhere(source, **options):
    return {"train": source, "val": source, "predict": source, **options}


class Contract(DataModuleContract):
    start_method = "forkserver"  # seconds quicker, and the last test here covers "spawn"
    slow_tests = ENGINE_ONLY
    annotated_keys = raw_samples.ANNOTATED

    def raw_sample(self, data, place):
        return raw_samples.raw_sample(data, place, "predict")


class TestLMDB(Contract):
    module = datamodules.LMDBDataModule
    slow_tests = ()

    def arguments(self, folder):
        return everywhere(
            write_datums(folder / "lmdb", random_images(15), [0, 1, 2] * 5), mean="compute", pad=2, mirror=True
        )

    def expected(self, index):
        images = torch.from_numpy(random_images(15)).double()
        return {"image": images[index].float() - images.mean((0, 2, 3)).float()[:, None, None], "label": index % 3}


class TestResidentLMDB(TestLMDB):
    slow_tests = ENGINE_ONLY

    def arguments(self, folder):
        return super().arguments(folder) | {"resident": True}


class TestImages(Contract):
    module = datamodules.ImageDataModule

    @pytest.fixture(
        autouse=True,
        params=[pytest.param(kind, marks=[pytest.mark.slow] * (kind not in QUICK_KINDS)) for kind in KINDS],
    )
    def container(self, request):
        self.kind = request.param

    kind = "class folders"

    def arguments(self, folder):
        return everywhere(write_kind(self.kind, folder), crop=16, random_resized_crop=True, mirror=True, dtype="uint8")

    def expected(self, index):
        usual = v2.Compose([v2.ToPILImage(), v2.Resize(18), v2.CenterCrop(16), v2.PILToTensor()])  # 16 / 0.875
        return {"image": usual(picture(index))}

    def test_labels(self, make):
        assert make().batch("val", range(15))["label"].tolist() == [index // 5 for index in range(15)]


class TestCIFAR10(Contract):
    module = datamodules.CIFAR10DataModule

    def arguments(self, folder):
        for split in ("train", "test"):
            path = write_datums(
                folder / f"cifar10_{split}_lmdb", random_images(20, (3, 32, 32)), [number % 3 for number in range(20)]
            )
        return {"root": folder, "val_fraction": 0.25, "predict": path}

    def expected(self, index):
        mean, std = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]])[..., None, None]
        return {"image": (torch.from_numpy(random_images(20, (3, 32, 32))[index]) - mean) / std, "label": index % 3}


class TestSequences(Contract):
    module = datamodules.SequenceDataModule

    def arguments(self, folder):
        for number in range(9):
            soundfile.write(folder / f"{number % 2}_{number}.wav", np.sin(np.arange(30 + 9 * number)) / 2, 8000)
        return everywhere(folder, labels=r"^(\d)", segment_length=50)

    def expected(self, index):
        lengths = {f"{number % 2}_{number}": 30 + 9 * number for number in range(9)}
        segments = [(name, start) for name in sorted(lengths) for start in range(0, lengths[name], 50)]
        name, start = segments[index]
        return {"name": name, "start": start, "input_length": min(lengths[name] - start, 50)}


class TestBucketedSequences(TestSequences):
    slow_tests = ()

    def arguments(self, folder):
        return super().arguments(folder) | {"bucket": True}


class TestCorpora(Contract):
    module = datamodules.SequenceDataModule

    @pytest.fixture(
        autouse=True,
        params=[
            layout if layout in ("Kaldi segments", "shards") else pytest.param(layout, marks=pytest.mark.slow)
            for layout in corpora.LAYOUTS
        ],
    )
    def layout(self, request):
        self.chosen = request.param

    chosen = "Kaldi segments"

    def arguments(self, folder):
        source = corpora.write_corpus(self.chosen, folder)
        return everywhere(source, pack=False, tokenizer="characters", speeds=(0.9, 1.0, 1.1))

    def expected(self, index):
        return {"input_length": len(corpora.CLIPS[index]), "text": corpora.TEXTS[index]}


@pytest.mark.slow
class TestSpeechRecipe(Contract):
    module = datamodules.SequenceDataModule

    def arguments(self, folder):
        noises(folder / "set", range(1000, 3250, 150))
        noises(folder / "sounds", [300, 5000], 8000, seed=1)
        augment = [datamodules.Reverb(folder / "sounds"), datamodules.AddNoise(folder / "sounds")]
        augment.append(datamodules.SpecAugment(frequency_width=3, warp=2))
        options = {"frontend": datamodules.LogMel(8, normalize="global"), "speeds": (0.9, 1.0, 1.1), "pack": False}
        return everywhere(folder / "set", augment=augment, **options)

    def expected(self, index):
        return {"name": f"{index:02}", "input_length": 1 + (1000 + 150 * index - 400) // 160}


class TestScenes(Contract):
    module = datamodules.SceneDataModule

    def arguments(self, folder):
        write_scenes(folder / "select", generate_scenes("select", 15))
        return everywhere(folder / "select", task="object", render=8)

    def expected(self, index):
        scenes = generate_scenes("select", 15)
        own = scenes.r_batch == index
        return {"refs": scenes.refs[own].astype(np.float32), "label": scenes.labels[own]}


class TestScenePairs(Contract):
    module = datamodules.ScenePairDataModule

    def arguments(self, folder):
        write_scenes(folder / "list", generate_configurations(1, 5, 2))
        return everywhere(folder / "list", one_hot=True) | {"val": None, "val_fraction": 0.4}

    def expected(self, index):
        ids = generate_configurations(1, 5, 2).ids
        first, second = ids[list(divmod(index, len(ids)))]
        return {"label": [0, 1] if first == second else [1, 0]}


class TestEpisodes(Contract):
    module = datamodules.EpisodeDataModule

    def arguments(self, folder):
        write_root(folder, [1, 3, 4] * 2), write_root(folder, [1, 3, 4], "task+1")
        (folder / "words.pkl").write_bytes(
            pickle.dumps({"task": dict.fromkeys([0, 1], torch.arange(24.0).view(3, 2, 4))})
        )
        return everywhere(folder, instructions=folder / "words.pkl", max_episode_length=2)

    def expected(self, index):
        return {"task": "task", "frame_id": [[0, -1], [0, 1], [2, -1], [0, 1], [2, 3]][index % 5]}


class TestUnpackedRaggedEpisodes(TestEpisodes):
    def arguments(self, folder):
        return super().arguments(folder) | {"pack": False, "ragged": True, "trajectories": True}

    def expected(self, index):
        return {"frame_id": [frame for frame in super().expected(index)["frame_id"] if frame >= 0]}


class TestTrajectories(Contract):
    module = datamodules.TrajectoryDataModule

    @pytest.fixture(
        autouse=True,
        params=[
            pytest.param(case, id=f"{case[0]}, pack={case[1]}", marks=[pytest.mark.slow] * (case != QUICK_TRAJECTORIES))
            for case in itertools.product(trajectories.FORMATS, (False, True))
        ],
    )
    def stored_as(self, request):
        self.format, self.pack = request.param

    format, pack = QUICK_TRAJECTORIES

    def arguments(self, folder):
        source, self.names = trajectories.FORMATS[self.format](folder)
        window = {self.names.action: range(3), self.names.camera: [-1, 0]}
        options = {"window": window, "crop": 12, "normalize": {self.names.state: "mean_std"}, "pack": self.pack}
        return everywhere(source, **options, splits={"train": None, "val": None})

    def expected(self, index):
        rows = next(rows for rows in trajectories.rows_by_episode() if index in rows)
        pictures = trajectories.pictures(np.clip([index - 1, index], *rows[[0, -1]]))[:, 2:14, 6:18]
        return {
            self.names.action: np.float32(trajectories.actions(np.minimum(index + np.arange(3), rows[-1]))),
            self.names.camera: np.float32(pictures.transpose(0, 3, 1, 2) / 255),
            "frame": index - rows[0],
        }


@pytest.mark.slow
class TestArrangedTrajectories(Contract):
    module = datamodules.TrajectoryDataModule

    def arguments(self, folder):
        return everywhere(
            robots.named_robot(folder, fps=20),
            rename={"observation.state": "state", trajectories.CAMERA: "top"},
            window={"action": range(3), "top": [-1, 0]},
            fps=10,
            joints={"action": ["gripper", "y"]},
            relative={"action": "state"},
            absolute={"action": ["gripper"]},
            augment=v2.ColorJitter(0.5),
            normalize={"state": "quantiles", "*": "imagenet"},
            pad_to={"action": 3},
        )

    def expected(self, index):
        rows = next(rows for rows in trajectories.rows_by_episode() if index in rows)
        y = np.float32(np.sin(np.minimum(index + np.array([0, 2, 4]), rows[-1])))
        action = np.stack([np.ones(3), y + np.float32(index), np.zeros(3)], 1)
        return {"action": np.float32(action), "action_dims": [True, True, False]}


class TestVoxels(Contract):
    module = datamodules.VoxelDataModule

    def arguments(self, folder):
        np.save(folder / "grids.npy", np.random.default_rng(0).random((15, 6, 6, 6)) < 0.3)
        return everywhere(folder / "grids.npy")

    def expected(self, index):
        grid = (np.random.default_rng(0).random((15, 6, 6, 6)) < 0.3)[index]
        return {"name": f"grids_{index}", "target": np.argwhere(grid) - 3}


class TestPointClouds(Contract):
    module = datamodules.PointCloudDataModule
    write = staticmethod(shapes.write_modelnet)

    def arguments(self, folder):
        options = {"points": 16, "normals": True, "rotate": True, "up": "z", "jitter": 0.01, "rescale": (0.8, 1.2)}
        return everywhere(self.write(folder / "set"), splits={"val": "train", "predict": "train"}, **options)

    def expected(self, index):
        return {"name": "{0}/train/{0}_{1:04}".format(shapes.CLASSES[index // 5], index % 5)}

    def label(self, index):
        return index // 5

    def test_labels(self, make):
        assert make().batch("val", range(15))["label"].tolist() == list(map(self.label, range(15)))


class TestHDF5Clouds(TestPointClouds):
    write = staticmethod(shapes.write_hdf5_set)

    def expected(self, index):
        return {"label": self.label(index)}

    def label(self, index):
        return index % 3


class TestDetection(Contract):
    module = datamodules.DetectionDataModule

    def arguments(self, folder):
        source = objects.write("COCO", objects.scenes(), folder) / "annotations/instances_train2017.json"
        return everywhere(source, targets=["masks", "keypoints"], size=64, scale_jitter=(0.5, 2), mirror=True)

    def expected(self, index):
        scene = objects.Scene(index)
        return {"name": f"{scene.name}.png", "stored_size": scene.size, "labels": [each for each, _ in scene.objects]}


@pytest.mark.slow
class TestDetectionAtOwnSizes(TestDetection):
    def arguments(self, folder):
        return super().arguments(folder) | {"size": None, "augment": v2.RandomRotation(20)}


class TestVideo(Contract):
    module = datamodules.VideoDataModule

    def arguments(self, folder):
        return everywhere(videos.write_classes(folder), frames=3, stride=2, crop=8, mirror=True, dtype="uint8")

    def expected(self, index):
        frames = videos.numbered_frames(9, index)[:5:2, :, 2:10]
        return {"video": frames.transpose(0, 3, 1, 2), "video_mask": [True] * 3, "start": 0}


class TestText(Contract):
    module = datamodules.TextDataModule
    annotated_keys = ()  # its labels are no detection's
    documents = tuple(f"document {number}{'!' * (number % 2)}" for number in range(10, 40))

    def arguments(self, folder):
        source = texts.write_lines(folder / "corpus.jsonl", self.documents)
        return everywhere(source, tokenizer="bytes", length=16)

    def expected(self, index):
        ids = [*load_tokenizer("bytes").encode(self.documents[index]), 256]
        return {"input_ids": ids + [256] * (16 - len(ids)), "labels": [-100, *ids[1:]] + [-100] * (16 - len(ids))}

    def raw_sample(self, data, place):
        return self.documents[place]


@pytest.mark.slow
class TestBucketedText(TestText):
    def arguments(self, folder):
        return super().arguments(folder) | {"packing": None, "bucket": True}

    def expected(self, index):
        return {"index": index}


@pytest.mark.slow
class TestTokenFiles(TestText):
    def arguments(self, folder):
        ids = [[*load_tokenizer("bytes").encode(text), 256] for text in self.documents]
        source = texts.write_tokens("llm.c", folder / "tokens.bin", ids)
        return everywhere(source, tokenizer="bytes", length=16, packing="best_fit")


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 15

    def __getitem__(self, index):
        return {"index": index, "square": index**2, "noise": torch.rand(2)}


class TestOwnDataset(Contract):
    module = datamodules.DatasetDataModule

    def arguments(self, folder):
        return everywhere(Noise(), eval_dataset=Noise(), fields={"kind": ["rare"] * 3 + ["usual"] * 12})

    def expected(self, index):
        return {"square": index**2}


class TestCombined(Contract):
    module = datamodules.CombinedDataModule

    def arguments(self, folder):
        paths = [write_datums(folder / str(count), random_images(count, seed=count)) for count in (6, 9)]
        return {"modules": [datamodules.LMDBDataModule(**everywhere(path, pad=1)) for path in paths]}

    def without_validation(self, given):
        return {"modules": [datamodules.LMDBDataModule(train=each.sources["train"]) for each in given["modules"]]}

    def expected(self, index):
        return {"label": index}


class TestBucketedMixture(Contract):
    """Shares in proportion to the sizes, as the suite expects each sample once in an epoch."""

    module = datamodules.CombinedDataModule

    def arguments(self, folder):
        folders = {name: speech.clips(folder / name, count, name) for name, count in (("a", 6), ("b", 4), ("c", 5))}
        return self.mixture_of({name: {"train": each} for name, each in folders.items()})

    def mixture_of(self, sources):
        first = next(iter(sources))
        sources[first] |= everywhere(sources[first]["train"])
        modules = {name: datamodules.SequenceDataModule(**own, speeds=(0.9, 1.1)) for name, own in sources.items()}
        return {"modules": modules, "temperature": 1, "bucket": True}

    @pytest.fixture
    def make(self, given):
        """`balance` and `weights` decide the modules' shares only where `temperature` does not."""

        def make(**options):
            is_weighted = bool({"balance", "weights"} & set(options))
            return self.module(**given | options | {"temperature": None if is_weighted else 1})

        return make

    def without_validation(self, given):
        modules = {name: each.hparams | {"val": None} for name, each in given["modules"].items()}
        return {"modules": {name: datamodules.SequenceDataModule(**own) for name, own in modules.items()}}

    def expected(self, index):
        return {"name": f"a{index}", "input_length": 20 + 3 * index}


@pytest.mark.slow
class TestRealBucketedMixture(TestBucketedMixture):
    annotated_keys = ("text", "text_present", "speaker", "speaker_present")  # which the mixture fills for sound alone

    @pytest.fixture(autouse=True)
    def real_corpora(self, real_data):
        self.real = speech.real_corpora(real_data)

    real = None

    def arguments(self, folder):
        if self.real is None:
            return super().arguments(folder)
        self.real["digits"]["subset"] = 11  # so that no step is too short for two ranks
        return self.mixture_of(self.real)

    def expected(self, index):
        return {"source": 0}


SUITES = [suite for name, suite in dict(globals()).items() if name.startswith("Test")]
del Contract


def test_no_module_is_left_out():
    assert {suite.module.__name__ for suite in SUITES} == {name for name in datamodules.__all__ if "Module" in name}


def batches_of(pickled):
    return [plain(next(iter(data.train_dataloader()))) for data in pickle.loads(pickled)]


@pytest.mark.slow
def test_used_modules_continue_in_a_spawned_process(tmp_path_factory):
    modules = [suite.module(**suite().arguments(tmp_path_factory.mktemp("data")), num_workers=0) for suite in SUITES]
    firsts = [plain([*data.train_dataloader()][0]) for data in modules]  # noqa: RUF015
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        continued = pool.apply(batches_of, [pickled := pickle.dumps(modules)])
    assert continued == batches_of(pickled) == [plain(next(iter(data.train_dataloader()))) for data in modules]
    assert all(batch != first for batch, first in zip(continued, firsts, strict=True))
