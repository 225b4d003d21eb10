"""The runs that release 0.2 recorded. Paths are relative to the folder that `v2/data.tar.gz` unpacks to."""

from functools import partial

import torch

from feedline import Ragged
from feedline.datamodules import (
    CIFAR10DataModule,
    CombinedDataModule,
    DatasetDataModule,
    EpisodeDataModule,
    Feature,
    ImageDataModule,
    LMDBDataModule,
    PointCloudDataModule,
    SceneDataModule,
    ScenePairDataModule,
    SequenceDataModule,
    TrajectoryDataModule,
    VoxelDataModule,
)
from support.released import SMALL, Noise

images = partial(ImageDataModule, crop=3, mirror=True, dtype="uint8", **SMALL)
speech = partial(SequenceDataModule, **SMALL)
clouds = partial(PointCloudDataModule, points=4, **SMALL)
voxels = partial(VoxelDataModule, voxel_size=0.75, sphere_radius=1, **SMALL)
trajectories = partial(TrajectoryDataModule, crop=2, dtype="uint8", **SMALL)

WEIGHTS = [float(number % 4) for number in range(18)]
FRAMES = [Feature("speech/frames", ".npy", 2, 4, normalize=True)]


def round_points(batch):
    """Sines and logarithms may differ in their last bit between machines."""
    return batch | {key: batch[key].round(decimals=2) for key in ("points", "normals")}


def combined(*modules, **options):
    return CombinedDataModule(modules=list(modules), **SMALL, **options)


IMAGE_CONTAINERS = {
    "images_folders": partial(images, train="images/root/train", val="images/root/val"),
    "images_root": partial(images, train="images/root", val="images/root"),
    "images_chosen_split": partial(images, train="images/root", val="images/root", splits={"val": "test"}),
    "images_flat": partial(images, train="images/table/files", val_fraction=0.2),
    "images_zip": partial(images, train="images/root.zip", val="images/root.zip"),
    "images_inside_zip": partial(images, train="images/root.zip/train", val_fraction=0.2),
    "images_tar": partial(images, train="images/folders.tar", val_fraction=0.2),
    "images_tar_of_tars": partial(images, train="images/nested.tar", val_fraction=0.2),
    "images_csv": partial(images, train="images/table/train.csv", columns={"label": "breed"}, val_fraction=0.2),
    "images_csv_splits": partial(images, train="images/table/splits.csv", val="images/table/splits.csv"),
    "images_csv_columns": partial(images, train="images/table/train.csv", columns={"label": ["tame", "young"]}),
    "images_csv_lists": partial(images, train="images/table/tags.csv", val_fraction=0.2),
    "images_txt": partial(images, train="images/table/list.txt", val_fraction=0.2),
    "images_jsonl": partial(images, train="images/captioned", val_fraction=0.2),
    "images_masks": partial(images, train="images/table/files", masks="images/masks", pad=1, val_fraction=0.2),
    "images_shards": partial(images, train="images/shards/train-{0..1}.tar", val_fraction=0.2),
    "images_shard_root": partial(images, train="images/shards", val="images/shards"),
    "images_shard_members": partial(
        images, train="images/members.tar", columns={"image": "left.png", "mask": "seg.png", "label": "json.class"}
    ),
    "images_parquet": partial(images, train="images/parquet", val="images/parquet"),
    "images_arrow": partial(images, train="images/set.arrow", val_fraction=0.2),
    "images_lmdb": partial(images, train="images/lmdb", val_fraction=0.2),
    "images_encoded_lmdb": partial(images, train="images/converted", val_fraction=0.2),
    "images_list": partial(images, train=["images/root/train", "images/root/test"], val="images/root/val"),
    "images_shard_list": partial(images, train=["images/shards/train-1.tar", "images/shards/train-0.tar"]),
}

IMAGE_OPTIONS = {
    "images_stratify": partial(images, train="images/root/train", val_fraction=0.3, stratify="label"),
    "images_group_by": partial(images, train="images/root/train", val_fraction=0.3, group_by="folder"),
    "images_fold": partial(images, train="images/root/train", fold=(1, 3), test_fraction=0.1, split_seed=4),
    "images_subset": partial(images, train="images/root/train", subset=0.7, stratify="label"),
    "images_balance": partial(images, train="images/table/list.txt", balance="label"),
    "images_weights": partial(images, train="images/root/train", weights=WEIGHTS, val_fraction=0.2),
    "images_replacement": partial(images, train="images/root/train", replacement=True, drop_last=True),
    "images_unshuffled": partial(images, train="images/root/train", shuffle=False),
    "images_steps": partial(images, train="images/root/train", steps_per_epoch=4),
    "images_parquet_blocks": partial(images, train="images/parquet", shuffle="blocks", val_fraction=0.2),
    "images_shard_blocks": partial(images, train="images/shards/train-{0..1}.tar", shuffle="blocks"),
    "images_skip": partial(images, train="images/damaged", on_error="skip", val_fraction=0.2),
    "images_skip_missing": partial(images, train="images/table/missing.csv", on_error="skip", val_fraction=0.2),
    "images_packed": partial(images, train="images/root/train", pack=True, classes=["cat", "dog", "owl"]),
    "images_recipe": partial(
        images, train="images/root", val="images/root", random_resized_crop=True, resize=4, keep_aspect=True, views=2
    ),
    "images_statistics": partial(
        images, train="images/root/train", mean="compute", std="compute", dtype="float32", erase=0.5, val_fraction=0.2
    ),
}

SPEECH_CONTAINERS = {
    "speech_folder": partial(speech, train="speech/folder", val_fraction=0.2),
    "speech_sidecars": partial(speech, train="speech/folder", columns={"text": "lab"}),
    "speech_chosen_split": partial(
        speech, train="speech/root", val="speech/root", splits={"train": "train", "val": "dev"}
    ),
    "speech_zip": partial(speech, train="speech/root.zip", val="speech/root.zip"),
    "speech_librispeech": partial(speech, train="speech/libri/set", val_fraction=0.2, tokenizer="characters"),
    "speech_librispeech_tar": partial(speech, train="speech/tar/set.tar"),
    "speech_ljspeech": partial(speech, train="speech/lj/lj", val_fraction=0.2),
    "speech_features": partial(
        speech, train="speech/names.txt", inputs=FRAMES, outputs=[Feature("speech/folder", ".wav")], val_fraction=0.2
    ),
    "speech_nemo": partial(speech, train="speech/nemo/train.json", val_fraction=0.2),
    "speech_kaldi": partial(speech, train="speech/kaldi/data/train", val_fraction=0.2),
    "speech_kaldi_segments": partial(speech, train="speech/segments/data/train", val_fraction=0.2),
    "speech_lhotse_cuts": partial(speech, train="speech/cuts/m/cuts.jsonl.gz", val_fraction=0.2),
    "speech_lhotse_supervisions": partial(speech, train="speech/supervisions/m/supervisions.jsonl"),
    "speech_common_voice": partial(speech, train="speech/voice/en/train.tsv", val_fraction=0.2),
    "speech_audiofolder": partial(speech, train="speech/audiofolder/set", val_fraction=0.2),
    "speech_csv": partial(speech, train="speech/table.csv", val_fraction=0.2),
    "speech_shards": partial(speech, train="speech/shards/shard-{0..1}.tar", val_fraction=0.2),
    "speech_parquet": partial(speech, train="speech/parquet/set.parquet", val_fraction=0.2),
    "speech_folder_list": partial(speech, train=["speech/root/train", "speech/root/dev"], val_fraction=0.2),
    "speech_manifest_list": partial(speech, train=["speech/nemo/second.json", "speech/nemo/first.json"]),
    "speech_label_pattern": partial(speech, train="speech/root/train", val="speech/root/dev", labels=r"^([a-z]+)_"),
    "speech_label_table": partial(speech, train="speech/folder", labels="speech/labels.csv", val_fraction=0.2),
    "speech_label_protocol": partial(speech, train="speech/folder", labels="speech/protocol.txt"),
}

SPEECH_OPTIONS = {
    "speech_group_by": partial(speech, train="speech/libri/set", val_fraction=0.25, group_by="speaker"),
    "speech_stratify": partial(speech, train="speech/table.csv", fold=(0, 4), stratify="label"),
    "speech_balance": partial(speech, train="speech/folder", balance="folder", subset=14),
    "speech_bucket": partial(speech, train="speech/segments/data/train", bucket=True, pack=False),
    "speech_weighted_buckets": partial(speech, train="speech/table.csv", bucket=True, weights=WEIGHTS[:16]),
    "speech_budget": partial(speech, train="speech/libri/set", max_batch_steps=600, val_fraction=0.2),
    "speech_blocks": partial(speech, train="speech/parquet/set.parquet", shuffle="blocks", pack=False),
    "speech_segments": partial(speech, train="speech/folder", segment_length=24, min_length=10, val_fraction=0.2),
    "speech_crop": partial(speech, train="speech/nemo/train.json", crop=16, max_length=180, pack=False),
    "speech_skip": partial(speech, train="speech/damaged", on_error="skip", val_fraction=0.2),
}

SHAPES = {
    "clouds_modelnet": partial(clouds, train="shapes/modelnet", val="shapes/modelnet", splits={"val": "test"}),
    "clouds_zip": partial(clouds, train="shapes/modelnet.zip", val_fraction=0.2, stratify="label"),
    "clouds_folders": partial(clouds, train="shapes/root", val="shapes/root", classes=["sofa", "bed", "chair"]),
    "clouds_names": partial(clouds, train="shapes/root/train/names.txt", val_fraction=0.2),
    "clouds_hdf5": partial(clouds, train="shapes/hdf5", val="shapes/hdf5", splits={"val": "test"}, normals=True),
    "clouds_hdf5_list": partial(clouds, train="shapes/hdf5/train_files.txt", balance="label"),
    "clouds_hdf5_pattern": partial(clouds, train="shapes/hdf5/ply_data_train*.h5", fold=(2, 3)),
    "clouds_skip": partial(clouds, train="shapes/damaged", on_error="skip", val_fraction=0.2),
    "clouds_augmented": partial(
        clouds,
        train="shapes/modelnet",
        normals=True,
        rotate=True,
        up="z",
        jitter=0.1,
        rescale=(0.8, 1.2),
        transform=round_points,
    ),
    "voxels_modelnet": partial(voxels, train="shapes/modelnet", val="shapes/modelnet", splits={"val": "test"}),
    "voxels_folders": partial(voxels, train="shapes/root", val="shapes/root", balance="label"),
    "voxels_names": partial(voxels, train="shapes/root/train/names.txt", val_fraction=0.2),
    "voxels_hdf5": partial(voxels, train="shapes/hdf5", val_fraction=0.2, stratify="label"),
    "voxels_grids": partial(voxels, train="shapes/grids.npy", voxel_size=None, val_fraction=0.2),
}

TRAJECTORIES = {
    "trajectories_lerobot": partial(
        trajectories,
        train="robots/lerobot",
        window={"action": range(3), "observation.images.top": [-1, 0]},
        normalize={"action": "min_max", "observation.state": "mean_std"},
        val_fraction=0.25,
    ),
    "trajectories_robomimic": partial(
        trajectories,
        train="robots/robomimic/demos.hdf5",
        val="robots/robomimic/demos.hdf5",
        episodes={"train": "train", "val": "valid"},
        normalize={"actions": "quantiles"},
    ),
    "trajectories_robomimic_whole": partial(trajectories, train="robots/robomimic/demos.hdf5", pack=False),
    "trajectories_aloha": partial(
        trajectories, train="robots/aloha", window={"action": range(2)}, edges="drop", resize=4, fold=(0, 4)
    ),
    "trajectories_zarr": partial(trajectories, train="robots/zarr/set.zarr", shuffle="blocks", pack=False),
    "trajectories_list": partial(
        trajectories, train=["robots/lerobot", "robots/older"], episodes=[0, 1, 4, 6], balance="task", keys=["action"]
    ),
}

OTHERS = {
    "lmdb": partial(LMDBDataModule, train="images/lmdb", crop=3, pad=1, fold=(0, 3), stratify="label", **SMALL),
    "lmdb_converted": partial(LMDBDataModule, train="images/converted", crop=3, balance="label", **SMALL),
    "cifar10": partial(CIFAR10DataModule, root="cifar", crop=4, pad=1, val_fraction=0.2, **SMALL),
    "scenes": partial(SceneDataModule, train="scenes.txt", task="object", subset=[7, 1, 2, 3, 5, 8, 9], **SMALL),
    "scene_pairs": partial(ScenePairDataModule, train="configurations.txt", **SMALL),
    "episodes": partial(EpisodeDataModule, train="episodes", max_episode_length=2, val_fraction=0.25, **SMALL),
    "dataset": partial(DatasetDataModule, train=Noise(), fields={"kind": [0] * 8 + [1] * 3}, balance="kind", **SMALL),
    "concatenated": lambda: combined(
        ImageDataModule(train="images/root/val", crop=3), ImageDataModule(train="images/root/test", crop=3), fold=(0, 4)
    ),
    "merged": lambda: combined(
        SequenceDataModule(train="speech/root/train"), SequenceDataModule(train="speech/folder"), mode="merge"
    ),
}

RUNS = IMAGE_CONTAINERS | IMAGE_OPTIONS | SPEECH_CONTAINERS | SPEECH_OPTIONS | SHAPES | TRAJECTORIES | OTHERS

COMMANDS = {
    "images": ["--data=ImageDataModule", "--data.train=images/root", "--data.val=images/root", "--data.crop=3"],
    "cifar10": ["--data=CIFAR10DataModule", "--data.root=cifar", "--data.crop=4", "--data.val_fraction=0.2"],
}
"""The runs of `feedline fit`, by the name of the folder that holds the config and checkpoint that each one saved."""


def as_json(value):
    """A batch, or a part of one, with every value and type kept."""
    if isinstance(value, Ragged):
        return as_json({"values": value.values, "counts": value.counts})
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "values": value.tolist()}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value


def evaluation_of(data):
    """The classes and the validation batches, on which a resumed run's scores depend."""
    batches = list(data.val_dataloader()) if data.split_names("val") else []
    return {"classes": data.classes, "val": as_json(batches)}
