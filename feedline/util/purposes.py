"""The DataModules' arguments by their purpose, for `--data.help` and the reference."""

from collections.abc import Iterable

_OWN = "What a sample holds"
"""The purpose of every argument that is not listed below, as most of a source's own are."""

_PURPOSES = {
    "Sources": (
        *("train", "val", "test", "predict", "root", "modules", "splits", "columns", "on_error"),
        *("audio_root", "video_root", "image_root", "database", "read_record", "eval_dataset", "episodes", "taskvars"),
    ),
    "Labels and targets": (
        *("classes", "unknown_classes", "labelled", "labels", "label_column", "label_type", "labelled_side"),
        *("targets", "box_format", "masks", "palette", "mask_fill", "blend", "outputs", "one_hot"),
    ),
    _OWN: (),
    "Resizing and cropping": (
        *("resize", "size", "keep_aspect", "interpolation", "crop", "center", "short", "eval_resize"),
        *("random_resized_crop", "crop_area", "crop_aspect", "crop_schedule"),
    ),
    "Augmentation": (
        *("augment", "eval_augment", "transform", "eval_transform", "mirror", "mirrored_keypoints", "pad"),
        *("erase", "views", "speeds", "scale_jitter", "rescale", "rotate", "jitter"),
    ),
    "Normalising": ("mean", "std", "scale", "pixel_range", "normalize", "unit_ball", "recentre", "unit_rgb"),
    "Holding out": ("val_fraction", "test_fraction", "fold", "stratify", "group_by", "split_seed"),
    "Choosing samples": (
        *("shuffle", "seed", "subset", "overfit", "balance", "weights", "replacement", "samples_per_class"),
        *("mix", "temperature", "mode", "steps_per_epoch", "min_length", "max_length", "max_episodes_per_taskvar"),
    ),
    "Batches": (
        *("batch_size", "eval_batch_size", "drop_last", "bucket", "max_batch_steps", "max_batch_seconds"),
        *("pad_value", "token_pad", "dtype", "channels_last", "as_tuple", "collate_fn"),
    ),
    "Workers, storage and devices": (
        *("num_workers", "multiprocessing_context", "persistent_workers", "pin_memory", "device", "resident"),
        *("pack", "cache_dir", "cache_limit", "cache_bytes", "storage_options"),
    ),
}


def by_purpose(names: Iterable[str]) -> dict[str, list[str]]:
    """These arguments under the titles of their purposes, each group in the order in which they were given."""
    purpose_of = {name: purpose for purpose, listed in _PURPOSES.items() for name in listed}
    groups: dict[str, list[str]] = {purpose: [] for purpose in _PURPOSES}
    for name in names:
        groups[purpose_of.get(name, _OWN)].append(name)
    return {purpose: group for purpose, group in groups.items() if group}
