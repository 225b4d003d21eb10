"""The processors of point clouds, voxels, episodes and scenes, on samples that are no files."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

from feedline import DataError
from feedline.datamodules import EpisodeDataModule, PointCloudDataModule, SceneDataModule, VoxelDataModule
from feedline.datamodules.scenes import generate_scenes
from support import labelled_clouds
from support.episodes import write_root
from support.serving import assert_same_bits

FEATURES = ["intensity", "red", "green", "blue"]


def assert_same(batch, expected, *keys):
    for key in keys:
        assert_same_bits(batch[key], expected[key], key)


def clouds(**options):
    Path("set").mkdir()
    for number in range(3):
        Path(f"set/{number}.ply").write_bytes(labelled_clouds.ply(labelled_clouds.table(number), "<"))
    return PointCloudDataModule(train="set", points=8, num_workers=0, split_seed=3, **options)


def test_every_form_of_a_cloud_gives_the_batch_of_its_file():
    data, rows = clouds(unit_ball=True), labelled_clouds.table(2)
    processor, expected = data.processor(), data.batch("train", [2])
    points, features = (labelled_clouds.columns(rows, names) for names in ("xyz", FEATURES))
    named = {"points": points, "point_label": rows["label"]} | {name: rows[name] for name in FEATURES}
    for form in ("set/2.ply", np.hstack([points, features]), {"points": torch.tensor(points), "features": features}):
        assert_same(processor(form, index=2), expected, "points", "features", "point_index")
    assert_same(processor(named, index=2), expected, "points", "features", "point_label")
    assert not torch.equal(processor(named)["points"], expected["points"])
    with pytest.raises(DataError, match="3 columns. Expected x, y, z, intensity, red, green, blue"):
        processor(points)
    with pytest.raises(DataError, match=r"'features' is \[30, 2\]. Expected \[30, 4\]"):
        processor({"points": points, "features": features[:, :2]})


def test_scores_for_each_point_may_have_their_classes_on_either_axis():
    processor, labels = clouds().processor(), torch.arange(16).view(2, 8) % 3
    scores = torch.nn.functional.one_hot(labels).float()
    for values in (labels, scores, scores.mT):
        assert_same_bits(processor.restore("point_label", values), labels)
    for values in (scores[:, :5], labels / 2):
        with pytest.raises(DataError, match=r"Expected whole class numbers \[B, 8\]"):
            processor.restore("point_label", values)
    with pytest.raises(DataError, match="hold NaN"):
        processor.restore("point_label", scores * torch.nan)


def test_a_mesh_may_be_arrays_and_keeps_the_keys_of_a_mixed_set():
    box, far = trimesh.creation.box((1, 2, 4)), np.random.default_rng(0).random((20, 3)) + 5e6
    Path("set").mkdir()
    box.export("set/a.off")
    np.save("set/b.npy", far)
    data = PointCloudDataModule(train="set", points=8, num_workers=0)
    processor = data.processor()
    batch = processor({"points": box.vertices, "faces": box.faces})
    assert_same(batch, data.batch("train", [0]), "points", "origin", "point_index")
    batch = processor(far)
    restored = processor.restore("points", batch["points"], batch)
    np.testing.assert_allclose(restored[0], far[batch["point_index"][0]], atol=1e-6, rtol=0)


def test_a_partial_scan_is_voxelised_whole_and_its_cells_go_back_to_points():
    surface = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
    Path("set").mkdir()
    np.savez("set/a.npz", surface=surface, partial=surface[:40])
    data = VoxelDataModule(train="set", voxel_size=0.125, num_workers=0)
    processor, expected = data.processor(), data.batch("train", [0])
    assert_same(processor({"surface": surface, "partial": surface[:40]}), expected, "state", "target")
    batch = processor({"partial": surface[:40]})
    assert_same(batch, expected, "state")
    assert "target" not in batch
    (centres,) = processor.restore("state", batch["state"])
    assert np.array_equal(centres, np.unique(np.round(surface[:40] * 8) / 8, axis=0))


def test_a_robots_observation_gives_the_first_step_of_its_episode():
    (_, observations, _, pixels, poses), _ = write_root(Path("root"), [1, 3])
    words = {"task": {0: [torch.ones(2, 4), torch.full((3, 4), 2.0)]}}
    cameras = ["left_shoulder", "right_shoulder", "wrist"]
    data = EpisodeDataModule(train="root", cameras=cameras, max_episode_length=3, instructions=words, num_workers=0)
    processor, expected = data.processor(), data.batch("train", [0])
    live = {
        "rgb": ((observations[0][:, 0] + 1) * 127.5).round().byte(),
        "points": observations[0][:, 1],
        "gripper": poses[0][0],
        "gripper_pixels": [pixels[0][name] for name in cameras],
        "instr": words["task"][0],
    }
    batch = processor(live)
    assert list(batch) == ["rgbs", "pcds", "gripper", "frame_id", "padding_mask", "instr", "instr_mask"]
    assert_same(batch, expected, *batch)
    assert processor(live | {"instr": torch.ones(2, 4)})["instr_mask"].tolist() == [[True, True, False]]
    stored = processor({"episode": "root/task+0/ep1.npy", "instr": words["task"][0]}, index=1)
    assert_same(stored, data.batch("train", [1]), "rgbs", "action", "instr", "task", "variation")
    for change, message in [
        ({"rgb": live["rgb"][:2]}, r"'rgb' is \[2, 3, 6, 8\]. Expected \[3, 3, 6, 8\]"),
        ({"instr": torch.ones(5, 4)}, "5 tokens. Expected at most 3"),
        ({"rgb": live["rgb"].float()}, "should lie on -1 to 1"),
        ({key: np.stack([live[key]] * 4) for key in live if key != "instr"}, "4 steps .* Expected at most 3"),
    ]:
        with pytest.raises(DataError, match=message):
            processor(live | change)


def test_a_scene_is_checked_and_its_objects_get_names():
    data = SceneDataModule(train=generate_scenes("parts", 2), classes=["no", "yes"], render=8)
    processor = data.processor()
    batch = processor({"targets": data.batch("train", [0])["targets"][0], "refs": []})
    assert batch["ref_image"].shape == (1, 3, 8, 8) and not batch["ref_image"].any()
    assert processor.restore("label", torch.tensor([[0.0, 1.0]])) == ["yes"]
    with pytest.raises(DataError, match="lacks 'refs'"):
        processor(np.zeros((2, 10)))
    with pytest.raises(DataError, match=r"is \[2, 9\]. Expected \[objects, 10\]"):
        processor({"targets": np.zeros((2, 9)), "refs": []})
