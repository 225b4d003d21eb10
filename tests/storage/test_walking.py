import pytest

from feedline.storage.containers.folder import entry_at


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ({"root/best": "dog"}, ["cat/a", "dog/a", "dog/young/a"]),
        ({"root/zoo": "dog"}, ["cat/a", "dog/a", "dog/young/a"]),
        ({"root/cat/friend": "../dog/young"}, ["cat/a", "dog/a", "dog/young/a"]),
        ({"root/a": "b", "root/b": "dog"}, ["cat/a", "dog/a", "dog/young/a"]),
        ({"root/wild": "../disk", "disk/best": "fox"}, ["cat/a", "dog/a", "dog/young/a", "wild/fox/a"]),
        ({"root/ant": ".store", "root/bee": ".store"}, ["ant/a", "cat/a", "dog/a", "dog/young/a"]),
    ],
)
def test_a_real_folder_wins_over_a_link_to_it(links, expected, tmp_path):
    for folder in ("root/cat", "root/dog", "root/dog/young", "root/.store", "disk/fox"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a").touch()
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    root = entry_at(tmp_path / "root")
    with pytest.warns(UserWarning, match="one folder through a link"):
        assert [file.name_below(root) for file in root.files()] == expected
