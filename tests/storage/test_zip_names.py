"""However a zip spells its folders, none is merged with another or split."""

import io
import struct
import zipfile
import zlib

import pytest

from feedline import DataError
from feedline.storage.containers.zip_archive import ZipArchive

JAPANESE = ["表紙/a.png", "表紙/ソ.png", "表面/a.png", "裏表/a.png"]  # 表 and ソ end in a backslash's byte in Shift-JIS


def names_read(tmp_path, members):
    """A member is a name for zipfile to store, or the bytes of one and maybe its Unicode Path field."""
    swaps = {}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for number, member in enumerate(members):
            if isinstance(member, str):
                archive.writestr(member, b"")
                continue
            stored, field = member if isinstance(member, tuple) else (member, b"")
            entry = zipfile.ZipInfo(f"#{number}#".ljust(len(stored), "_"))
            entry.extra = field
            archive.writestr(entry, b"")
            swaps[entry.filename.encode()] = stored
    content = packed.getvalue()
    for placeholder, stored in swaps.items():
        content = content.replace(placeholder, stored)
    (tmp_path / "a.zip").write_bytes(content)
    return [key.decode() for key in ZipArchive(tmp_path / "a.zip").keys()]  # noqa: SIM118


def unicode_path(name, stored):
    return struct.pack("<HHBI", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(stored)) + name.encode()


def test_the_unicode_field_names_a_member_unless_that_was_renamed(tmp_path):
    members = [(name.encode("cp932"), unicode_path(name, name.encode("cp932"))) for name in JAPANESE]
    renamed = ("café/a.png".encode("cp437"), unicode_path("thé/a.png", b"other"))
    unspellable = (b"??/a.png", unicode_path("고양/a.png", b"??/a.png"))
    assert names_read(tmp_path, [*members, renamed, unspellable]) == [*JAPANESE, "café/a.png", "고양/a.png"]


def test_half_a_character_is_no_separator(tmp_path):
    names = names_read(tmp_path, [name.encode("cp932") for name in JAPANESE])
    assert [name.encode("cp437").decode("cp932") for name in names] == JAPANESE


def test_a_folder_has_one_name_however_its_members_are_spelled(tmp_path):
    assert names_read(tmp_path, ["кот/é.png", "кот/a.png".encode("cp866")]) == ["кот/é.png", "кот/a.png"]
    # In GBK, this folder's bytes are valid UTF-8 by chance, and the second file's are not.
    names = names_read(tmp_path, ["鱼/a.png".encode("gbk"), "鱼/猫狗.png".encode("gbk")])
    assert len({name.partition("/")[0] for name in names}) == 1


def test_backslashes_part_folders_where_that_is_sure(tmp_path):
    members = [b"cat\\a.png", "café\\a.png".encode(), "bär\\a.png".encode("cp437")]
    assert names_read(tmp_path, members) == ["cat/a.png", "café/a.png", "bär/a.png"]
    with pytest.raises(DataError, match="unknown code page"):
        names_read(tmp_path, ["表紙\\a.png".encode("cp932")])
