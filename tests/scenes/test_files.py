import json

import numpy as np
import pytest
import yaml

from feedline import DataError
from feedline.cli import main
from feedline.datamodules import SceneDataModule, ScenePairDataModule
from feedline.datamodules.scenes import Scenes, generate_configurations, generate_scenes, read_scenes, write_scenes
from feedline.datamodules.scenes.generation import TASKS

ROW = "1 0 0 1.5 0.25 0.5 1 -300.5 1e4 0.125"
SECTIONED = f"targets\n0 {ROW} \n1 {ROW} \n1 {ROW} \nrefs\n1 {ROW} \nlabels\n1 \n0 \nt_idx\nr_idx\n"
LIST = f"\n0\n{ROW} \n{ROW} \n\n3\n\n3\n{ROW} \n\n"
HABITS = {
    "no trailing spaces": lambda text: text.replace(" \n", "\n"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ","),
    "BOM": lambda text: "\ufeff" + text,
    "no last line break": str.rstrip,
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "upper case": str.upper,
    "a title": lambda text: "2020 run, second try\n" + text,
}


def read(tmp_path, text):
    (tmp_path / "scenes").write_bytes(text.encode())
    return read_scenes(tmp_path / "scenes")


@pytest.mark.parametrize("habit", HABITS)
def test_how_a_file_was_saved_changes_nothing(tmp_path, habit):
    row = [float(value) for value in ROW.split()]
    np.testing.assert_equal(read(tmp_path, HABITS[habit](SECTIONED)), ([row] * 3, [0, 1, 1], [row], [1], [1, 0], 2))
    np.testing.assert_equal(read(tmp_path, HABITS[habit](LIST)), ([row] * 3, [2, 0, 1], [0, 3, 3]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SECTIONED.replace("0.125 \nrefs", "\nrefs"), "line 4 has 10 value"),
        (SECTIONED.replace("1.5", "1,5", 1), "line 2 has 12 value"),
        (SECTIONED.replace("1e4", "nan", 1), "line 2 has 'nan'"),
        (SECTIONED.replace("1e4", "1e99", 1), "line 2 has '1e99'"),
        (SECTIONED.replace("0 \nt_idx", "no \nt_idx"), "line 9 has 'no'"),
        (SECTIONED.partition("labels")[0], "no 'labels' section"),
        (SECTIONED.replace("targets\n", ""), "line 1 holds numbers before"),
        (SECTIONED.replace("targets\n0", "targets\n2"), "line 3: .* lower than"),
        (SECTIONED.replace("refs\n1", "refs\n1e12"), "line 6: .* limit"),
        (SECTIONED.replace("refs\n1", "refs\n0.5"), "line 6: .* no whole number"),
        (SECTIONED.replace("labels\n", "labels\n1\n1\n"), "line 7: 4 labels fit neither"),
        (SECTIONED * 2, "line 12 opens a second"),
        (LIST.replace("0.125 \n\n3", "\n\n3", 1), "line 4 has 9 value"),
        (LIST.replace("\n0\n", ""), "line 1 should hold a configuration id"),
        ((LIST * 2).replace(ROW, "1", 1), "line 3 is one value"),
        (f"0\n{ROW}\n{ROW}\n\n{ROW}\n\n1\n{ROW}\n", "line 5 starts a scene with no id"),
        (f"targets\n0 {ROW}\nrefs\nlabels\n1\n0\nt_idx\n0\n", "2 labels fit neither"),
        ("", "holds no scenes"),
        ('{"data": [[]],\n"labels": [1', "damaged JSON.*line 2"),
        ('{"data": [[[1, 2]]], "labels": [1]}', r"data\[0\] has an object"),
        ('{"data": [[[], []], [[]]], "labels": [1, 0]}', r"data\[1\] is no pair"),
        ('{"data": [[]], "labels": ["1"]}', r"labels\[0\]"),
        ('{"data": ' + "[" * 100_000, "damaged JSON"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_files_are_refused_by_name_and_line(tmp_path, text, message):
    with pytest.raises(DataError, match=f"scenes.*{message}"):
        read(tmp_path, text)


def test_json_scenes_of_two_objects_are_no_pairs(tmp_path):
    scene = [list(range(10))] * 2
    assert len(read(tmp_path, json.dumps({"data": [scene], "labels": [1]})).refs) == 0
    assert read(tmp_path, json.dumps({"data": [[[], scene]], "labels": [1]})).r_batch.tolist() == [0, 0]


def test_each_module_names_the_other(tmp_path):
    for text, wrong, right in ((LIST, SceneDataModule, "ScenePair"), (SECTIONED, ScenePairDataModule, "SceneData")):
        (tmp_path / right).write_text(text)
        with pytest.raises(DataError, match=f"Use {right}"):
            wrong(train=tmp_path / right).setup()


@pytest.mark.parametrize("name", ["scenes", "scenes.json"])
def test_what_is_written_reads_back_exactly(tmp_path, name):
    empty_first_and_last = Scenes(np.ones((2, 10)), np.array([1, 1]), np.ones((0, 10)), [], [1, 0, 1, 0], 4)
    for number, scenes in enumerate([*(generate_scenes(task, 60) for task in TASKS), empty_first_and_last]):
        write_scenes(tmp_path / f"{number}{name}", scenes)
        np.testing.assert_equal(read_scenes(tmp_path / f"{number}{name}"), scenes)


def spacing(scene):
    """Distances between the objects in order of colour, in units of their size."""
    ordered = scene[np.argsort(scene[:, 4:7].sum(1))]
    return np.sort(np.linalg.norm(ordered[:, None, 7:9] - ordered[:, 7:9], axis=2), axis=None) / scene[:, 3].mean()


def examples(scenes):
    for number in range(scenes.examples):
        yield scenes.targets[scenes.t_batch == number], scenes.refs[scenes.r_batch == number]


def test_generated_labels_follow_from_the_geometry():
    scenes = generate_scenes("discrimination", 200, objects=(5, 8), max_rotation=0.1)
    gaps = np.array([abs(spacing(first) - spacing(second)).max() for first, second in examples(scenes)])
    assert ((gaps < 1.2) == scenes.labels).mean() > 0.95 and 0.4 < scenes.labels.mean() < 0.6
    turns = [(first[:, 9].mean() - second[:, 9].mean()) / np.pi for first, second in examples(scenes)]
    assert -0.04 < min(turns) < 0.02 and 0.08 < max(turns) < 0.14

    parts = generate_scenes("parts", 40)
    found = [np.allclose(spacing(query), spacing(scene[: len(query)])) for query, scene in examples(parts)]
    assert found == parts.labels.tolist() == [1, 0] * 20

    select, count = generate_scenes("select", 100, objects=(1, 4)), generate_scenes("count", 100, objects=(1, 4))
    gaps = abs(select.refs - select.targets[select.r_batch])[select.labels == 1]
    assert not gaps[:, :3].any() and 0.03 < gaps[:, 4:7].mean() < 0.05
    assert np.bincount(select.r_batch, select.labels).tolist() == count.labels.tolist()


def test_identification_sets_share_their_reference():
    sets = [generate_scenes("identification", 50, **seeds) for seeds in ({}, {"seed": 1}, {"reference_seed": 1})]
    colours = [scenes.targets[:, 4:7].mean(0) for scenes in sets]
    assert abs(colours[0] - colours[1]).max() < 0.005 < abs(colours[0] - colours[2]).max()
    assert not np.array_equal(sets[0].labels, sets[1].labels)


def test_versions_of_an_id_are_one_arrangement(tmp_path):
    write_scenes(tmp_path / "list", made := generate_configurations(2, 3, 4, max_rotation=2, shuffle=True))
    np.testing.assert_equal(read_scenes(tmp_path / "list"), made)
    spacings = np.array([spacing(scene) for scene in made.objects.reshape(24, 3, 10)])
    assert np.array_equal(np.isclose(spacings[:, None], spacings).all(2), made.ids[:, None] == made.ids)


@pytest.mark.parametrize("kind", ["select --examples 40", "count --examples 40", "configurations --versions 2"])
def test_from_generate_through_inspect_to_training(kind, capsys, tmp_path):
    task, *options = kind.split()
    assert main(["generate", "scenes", task, "made", *options]) == 0
    assert main(["generate", "scenes", task, "made"]) == 1
    assert "never overwritten" in capsys.readouterr().err
    assert main(["inspect", "made"]) == 0
    (tmp_path / "config.yaml").write_text(printed := capsys.readouterr().out)
    assert yaml.safe_load(printed)["data"]["init_args"].get("task", "scene") == (
        "object" if task == "select" else "scene"
    )
    quick = ["--trainer.fast_dev_run=true", "--trainer.logger=false", "--trainer.accelerator=cpu"]
    assert main(["fit", "--config", str(tmp_path / "config.yaml"), *quick]) == 0
