"""The lists and tables in which sets of videos are published."""

import json
import os
from pathlib import Path

import pytest
import yaml

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import VideoDataModule
from support.pictures import tar_bytes, write_files, zip_bytes
from support.videos import numbered, sound_alone, write_classes


def module(**options):
    return VideoDataModule(**{"frames": 2, "dtype": "uint8", "num_workers": 0} | options)


def served(data, split="train", key="label"):
    """Each video's number, with its value of the key."""
    batch = data.batch(split, range(len(data.dataset(split))))
    values = batch[key] if isinstance(batch[key], list) else batch[key].tolist()
    return list(zip(batch["video"][:, 0, 1, 0, 0].tolist(), values, strict=True))


def ucf():
    files = {
        "UCF-101/Hammering/v_Hammering_g08_c01.avi": numbered(2, 1),
        "UCF-101/HammerThrow/v_HammerThrow_g08_c01.avi": numbered(2, 2),
        "UCF-101/HammerThrow/v_HammerThrow_g01_c01.avi": numbered(2, 3),
        "lists/classInd.txt": "1 Hammering\r\n2 HammerThrow\r\n",
        "lists/trainlist01.txt": "Hammering/v_Hammering_g08_c01.avi 1\r\nHammerThrow/v_HammerThrow_g08_c01.avi 2\r\n",
        "lists/testlist01.txt": "HammerThrow/v_HammerThrow_g01_c01.avi\r\n\r\n",
    }
    return write_files(Path("ucf"), files)


@pytest.mark.filterwarnings("ignore:.*lacks the classes")
def test_ucf101_counts_classes_from_one():
    root = ucf()
    data = module(train=root / "lists/trainlist01.txt", test=root / "lists/testlist01.txt", val=None)
    assert served(data) == [(1, 0), (2, 1)] and served(data, "test") == [(3, 1)]
    assert data.classes == ["Hammering", "HammerThrow"]
    assert served(module(train=root / "lists/trainlist01.txt", classes=["HammerThrow", "Hammering"])) == [
        (1, 1),
        (2, 0),
    ]
    with pytest.warns(UserWarning, match="also in 'test'"):
        assert len(module(train=root / "UCF-101", test=root / "lists/testlist01.txt").dataset("train")) == 2


@pytest.mark.parametrize(("folder", "labels"), [("videos", [0, 1, 1]), ("{}", [1, 0, 1])])
def test_a_list_of_ucf101s_files_keeps_labels_that_its_folders_do_not_give(folder, labels):
    paths = [f"{folder.format(name)}/v_{name}_g01_c01.avi" for name in ("Archery", "Biking", "Diving")]
    lines = "".join(f"{path} {label}\n" for path, label in zip(paths, labels, strict=True))
    root = write_files(Path("set"), {path: numbered(2, n) for n, path in enumerate(paths)} | {"list.txt": lines})
    assert served(module(train=root / "list.txt")) == list(enumerate(labels))


def test_the_numbers_of_hmdb51_are_splits():
    files = {}
    for first, label in ((0, "brush_hair"), (10, "golf")):
        names = [f"Film_#{split}_[a;b]_{label}_u_nm_np1_ba_goo_0.avi" for split in range(3)]
        files |= {f"videos/{label}/{name}": numbered(2, first + split) for split, name in enumerate(names)}
        files[f"splits/{label}_test_split1.txt"] = "".join(f"{name} {n} \r\n" for n, name in enumerate(names))
    lists = write_files(Path("hmdb"), files) / "splits/*_split1.txt"
    data = module(train=lists, test=lists)
    assert served(data) == [(1, 0), (11, 1)] and served(data, "test") == [(2, 0), (12, 1)]
    assert data.classes == ["brush_hair", "golf"]
    write_files(lists.parent, {"golf_test_split1.txt": "a.avi 7\n"})
    with pytest.raises(DataError, match="has the line 'a.avi 7'"):
        module(train=lists).setup()


def test_rarer_formats_are_read_unless_they_lie_beside_a_converted_copy():
    bare = numbered(2, 2, format="h264")
    files = {"a.h264": bare, "a.mp4": numbered(2, 1), "b.h264": bare, "c.QT": numbered(2, 3, format="mov")}
    data = module(train=write_files(Path("set"), files))
    assert served(data, key="name") == [(1, "a.mp4"), (2, "b.h264"), (3, "c.QT")]


def test_a_list_finds_its_videos_from_its_own_folder_or_by_video_root(monkeypatch):
    root = ucf().absolute()
    monkeypatch.chdir(root / "lists")
    assert served(module(train="trainlist01.txt")) == [(1, 0), (2, 1)]
    os.renames(root / "UCF-101", root.parent / "far/away")
    with pytest.raises(DataError, match="no videos for .*trainlist01.txt.* Set video_root"):
        module(train="trainlist01.txt").setup()
    assert served(module(train="trainlist01.txt", video_root=root.parent / "far")) == [(1, 0), (2, 1)]


def kinetics():
    header = "label,youtube_id,time_start,time_end,split,is_cc\n"
    files = {
        "train/-aaaaaaaaaa_000005_000015.mp4": numbered(2, 1),
        "train/bbbbbbbbbbb_000000_000010.mp4": numbered(2, 2),
        "val/ccccccccccc_000120_000130.mp4": numbered(2, 3),
        "annotations/train.csv": f"\ufeff{header}zumba,-aaaaaaaaaa,5,15,train,0\n"
        '"air drumming",bbbbbbbbbbb,0,10,train,1\n',
        "annotations/val.csv": f"{header}zumba,ccccccccccc,120,130,val,0\nzumba,ddddddddddd,1,11,val,0\n",
        "annotations/hidden.csv": "youtube_id,time_start,time_end,split\nccccccccccc,120,130,test\n",
    }
    return write_files(Path("k400"), files) / "annotations"


@pytest.mark.filterwarnings("ignore:.*lacks the classes")
def test_kinetics_names_its_files_by_their_times():
    lists = kinetics()
    sources = {"train": lists / "train.csv", "val": lists / "val.csv", "predict": lists / "hidden.csv"}
    with pytest.raises(DataError, match="ddddddddddd_000001_000011.* is not there.*on_error='skip'"):
        module(**sources).setup()
    with pytest.warns(UserWarning, match="Skipping 1 of the 2"):
        data = module(**sources, on_error="skip")
        assert served(data) == [(1, 1), (2, 0)] and served(data, "val") == [(3, 1)]
    assert data.classes == ["air_drumming", "zumba"] and "label" not in data.batch("predict", [0])
    data = module(train=lists / "train.csv", columns={"free": "is_cc"}, classes=["zumba", "air drumming"])
    assert served(data, key="free") == [(1, 0), (2, 1)] and served(data) == [(1, 0), (2, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "Label;Time End;Time Start;YouTube ID\r\nair drumming;10;0;bbbbbbbbbbb\r\n;;;\r\n",
        "Kinetics, cleaned\n\nlabel, youtube_id, time_start, time_end\nair drumming, bbbbbbbbbbb, 0.0, 10.0\n",
    ],
)
def test_kinetics_as_a_spreadsheet_saves_it(text):
    lists = write_files(kinetics(), {"train.csv": text})
    data = module(train=lists / "train.csv")
    assert served(data) == [(2, 0)] and data.classes == ["air_drumming"]
    write_files(lists, {"train.csv": text.replace("10", "soon")})
    with pytest.raises(DataError, match="'bbbbbbbbbbb' in .*train.csv has the times .*soon"):
        module(train=lists / "train.csv").setup()


def test_something_something_has_templates_and_its_own_numbers():
    classes = ["Pulling something from right to left", "Pulling something, but it stays", "Pulling something"]
    rows = [
        {"label": "pulling a cup", "template": "Pulling [something]", "id": "7", "placeholders": ["a cup"]},
        {"id": "12", "label": "pulling a car", "template": "Pulling [something], but it stays", "placeholders": []},
    ]
    files = {
        "labels/labels.json": json.dumps({name: str(number) for number, name in enumerate(classes)}),
        "labels/train.json": json.dumps(rows, indent=1),
        "labels/test.json": json.dumps([{"id": "12"}]),
        "labels/test-answers.csv": f"12;{classes[1]}\n7;{classes[2]}\n",
    }
    lists = write_files(Path("set"), files | {f"videos/{n}.webm": numbered(2, n) for n in (7, 12)}) / "labels"
    data = module(train=lists / "train.json", predict=lists / "test.json")
    assert served(data) == [(7, 2), (12, 1)] and data.classes == classes
    assert served(data, key="text") == [(7, "pulling a cup"), (12, "pulling a car")]
    assert served(data, "predict", "name") == [(12, "videos/12.webm")]
    assert served(module(test=lists / "test-answers.csv"), "test") == [(12, 1), (7, 2)]
    (lists / "labels.json").unlink()
    assert served(module(train=lists / "test-answers.csv")) == [(12, 1), (7, 0)]


def test_a_list_of_paths_and_numbers_may_have_spaces_and_lead_anywhere():
    root = write_files(Path("far").absolute(), {"air drumming/a.mp4": numbered(2, 1), "b c.mp4": numbered(2, 2)})
    write_files(Path("lists"), {"all.csv": f"{root}/air drumming/a.mp4 3\n{root}/b c.mp4 0\n"})
    assert served(module(train="lists/all.csv")) == [(1, 3), (2, 0)]


def test_a_video_may_have_a_row_for_each_caption():
    table = "video,caption,channel\na.mp4,one,1\na.mp4,two,2\nb.mp4,three,1\n"
    root = write_files(Path("set"), {"a.mp4": numbered(2, 1), "b.mp4": numbered(2, 2), "metadata.csv": table})
    assert served(module(train=root), key="text") == [(1, "one"), (1, "two"), (2, "three")]
    assert served(module(train=root, columns={"channel": "channel"}), key="channel") == [(1, 1), (1, 2), (2, 1)]


def test_the_captions_of_a_video_that_lies_elsewhere_are_held_out_together():
    root = write_files(Path("far").absolute(), {f"{number}.mp4": numbered(2, number) for number in range(4)})
    rows = [f"{root}/{number % 4}.mp4,caption {number}" for number in range(12)]
    write_files(Path("lists"), {"all.csv": "\n".join(["video,caption", *rows])})
    data = module(train="lists/all.csv", val_fraction=0.5)
    train, val = ([video for video, _ in served(data, split, "text")] for split in ("train", "val"))
    assert len(train) == len(val) == 6 and not set(train) & set(val)


def stretches(*rows, header="video,start,end,label"):
    videos = {f"{name}.mp4": numbered(50, number) for number, name in enumerate("abcd")}
    return write_files(Path("set"), videos | {"rows.csv": "\n".join([header, *rows])}) / "rows.csv"


def test_a_clip_stays_within_its_rows_stretch():
    table = stretches("a.mp4,0.2,0.4,x", "a.mp4,0:00:01,0:00:01.08,y", "b.mp4,1.9,5,x", "b.mp4,0.05,0.06,y")
    batch = module(train=table, frames=3).batch("train", [0] * 30 + [1, 2, 3], augment=True)
    clips = batch["video"][:, :, 0, 0, 0].tolist()
    assert set(map(tuple, clips[:30])) == {(5, 6, 7), (6, 7, 8), (7, 8, 9)}
    assert clips[30:] == [[25, 26, 26], [48, 49, 49], [1, 1, 1]] and batch["video_mask"][30:].sum(1).tolist() == [
        2,
        2,
        1,
    ]


def test_times_that_may_be_those_of_cut_files_are_asked_about():
    table = stretches("a.mp4,1,2,x", "b.mp4,30,40,y", header="video,time_start,time_end,label")
    with pytest.raises(DataError, match=r"columns=\{'start': 'time_start'"):
        module(train=table).setup()
    assert served(module(train=table, columns={"start": None}), key="start") == [(0, 0), (1, 0)]
    data = module(train=table, columns={"start": "time_start", "end": "time_end"})
    assert data.batch("train", [0])["start"].tolist() == [25]
    with pytest.raises(DataError, match="b.mp4: it ends after 2 seconds, and its row starts at 30"):
        data.batch("train", [1])
    with pytest.raises(ConfigError, match="needs a table"):
        module(train="set/*.mp4", columns={"start": "json.start"}).setup()


def named(pattern):
    files = {pattern.format(video, part): numbered(2, video) for video in range(4) for part in range(3)}
    return write_files(Path("set"), files)


@pytest.mark.parametrize(
    "write",
    [
        lambda: stretches(*(f"{name}.mp4,{n / 2},{n / 2 + 0.5},x" for name in "abcd" for n in range(3))),
        lambda: named("Golf/v_Golf_g0{}_c0{}.avi"),
        lambda: named("abcdefghij{}_00000{}_000020.mp4"),
        lambda: named("golf/The_Open_{}_golf_f_cm_np1_ri_med_{}.avi"),
    ],
)
def test_clips_of_one_video_stay_on_one_side(write):
    source = write()

    def sides(**options):
        data = module(train=source, val_fraction=0.5, **options)
        return [{video for video, _ in served(data, split, "name")} for split in ("train", "val")]

    for seed in range(3):
        train, val = sides(split_seed=seed)
        assert len(train) == len(val) == 2 and not train & val
    assert set.intersection(*sides(group_by=False))


@pytest.mark.parametrize("container", ["zip", "tar"])
def test_a_list_may_lie_in_an_archive_that_holds_long_videos(container, monkeypatch):
    monkeypatch.setattr("feedline.datasets.videos._MOST_WHOLE_BYTES", 0)
    members = {"a.mp4": numbered(50, 1), "metadata.csv": "video,start,end\na.mp4,0,1\na.mp4,1,2\n"}
    Path(f"set.{container}").write_bytes((zip_bytes if container == "zip" else tar_bytes)(members))
    assert served(module(train=f"set.{container}"), key="start") == [(1, 0), (1, 25)]


@pytest.mark.parametrize(
    ("write", "facts"),
    [
        (lambda: write_files(write_classes(Path("set")), {"a/bad.mp4": b"x"}), ["class folders", "damaged: 1"]),
        (lambda: ucf() / "lists/trainlist01.txt", ["a list of UCF101", "frames a second: 25 (2)"]),
        (lambda: stretches("a.mp4,0,1,x", "a.mp4,1,2,y"), ["videos: 2", "sizes: 8x12 (2)"]),
    ],
)
@pytest.mark.sampled(3)
def test_inspect(write, facts, capsys):
    assert main(["inspect", str(write()), "--output=shown"]) == 0
    report = capsys.readouterr().out
    assert all(fact in report for fact in facts) and list(Path("shown").rglob("*.gif")), report
    assert yaml.safe_load(report)["data"]["class_path"].endswith("VideoDataModule")


@pytest.mark.slow
def test_inspect_takes_sound_in_a_videos_container_for_speech(capsys):
    assert main(["inspect", str(write_files(Path("set"), {"a.mp4": sound_alone()}))]) == 0
    assert "SequenceDataModule" in capsys.readouterr().out
