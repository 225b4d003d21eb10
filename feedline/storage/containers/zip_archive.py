"""Zip files, read in place: each member unpacks on its own."""

import io
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator

from feedline.errors import DecodeError, UnsupportedError
from feedline.storage.containers.archives import Archive, Member, key_of, within_limit
from feedline.storage.containers.zip_names import names_of
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.failures import raise_failed_read
from feedline.storage.fetching.spans import Span
from feedline.storage.limits import check_unpacked

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_USUAL_HEADER_BYTES = 400
_ENCRYPTED = 1
_FAILURES = (zipfile.BadZipFile, NotImplementedError, EOFError, UnicodeError, zlib.error, struct.error)


class ZipArchive(Archive):
    """A place is a size, a header's offset, a packed size, a method and a checksum."""

    suffixes = (".zip",)

    def members(self) -> Iterator[Member]:
        try:
            with self.file.open() as stream, zipfile.ZipFile(stream) as archive:
                listed = archive.infolist()
        except _FAILURES as error:
            raise_failed_read(error.__context__)  # zipfile takes any failure to read a file's end for damage
            raise DecodeError(f"it is cut, damaged or no zip ({error})") from error
        for each, name in zip(within_limit(listed, self.path), names_of(listed), strict=True):
            if name.endswith("/"):
                continue
            if each.flag_bits & _ENCRYPTED or stat.S_ISLNK(each.external_attr >> 16):
                raise UnsupportedError(f"its member {name} is encrypted or a link, and neither is read")
            if not 0 <= each.header_offset <= self.file.size - each.compress_size - _LOCAL_HEADER.size:
                raise DecodeError(f"its member {name} lies outside it")
            size = min(each.file_size, MOST_FILE_BYTES + 1)
            yield key_of(name, self.path), (size, each.header_offset, each.compress_size, each.compress_type, each.CRC)

    def span_at(self, *place: int) -> Span:
        _, start, packed_size, *_ = place
        return Span(self.file, start, min(_USUAL_HEADER_BYTES + packed_size, self.file.size - start))

    def unpack(self, *place: int) -> bytes:
        member = zipfile.ZipInfo()
        member.file_size, start, member.compress_size, member.compress_type, member.CRC = place
        if member.file_size > MOST_FILE_BYTES:
            raise UnsupportedError(f"a member above the limit of {MOST_FILE_BYTES:,} bytes")
        check_unpacked("a member", member.file_size, member.compress_size)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
            raise UnsupportedError(f"a member packed by method {member.compress_type}, where only deflate is read")
        # The local header's lengths may differ from those in the central directory.
        stored = self.span_at(*place).read()
        magic, *lengths = _LOCAL_HEADER.unpack_from(stored)
        header = _LOCAL_HEADER.size + sum(lengths)
        end = header + member.compress_size
        if magic != b"PK\x03\x04" or start + end > self.file.size:
            raise DecodeError("a damaged member")
        packed = io.BytesIO(stored if end <= len(stored) else self.file.read(start, end))
        packed.seek(header)
        try:
            content = zipfile.ZipExtFile(packed, "r", member).read(member.file_size + 1)
        except _FAILURES as error:
            raise DecodeError(f"a damaged member ({error})") from error
        if len(content) != member.file_size:
            raise DecodeError("a damaged member")
        return content
