"""File systems of fsspec's other than S3, by stand-ins that behave as their sources say."""

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from feedline import StorageError
from feedline.storage.network.messages import Read
from support.served import CONTENT, read_apart, remote_file


class Opened(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fetched.append(end - start)
        if self.fs.error:
            raise self.fs.error
        return CONTENT[start:end]


class StandIn(AbstractFileSystem):
    """It has fsspec's own `cat_file`, and tells of a file what gcsfs does."""

    protocol = "standin"

    def _open(self, path, **options):
        return Opened(self, path, **options)

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": len(CONTENT), **self.marks}


class HttpError(Exception):
    code = 401


@pytest.fixture
def system(quick_retries):
    fsspec.register_implementation("standin", StandIn, clobber=True)
    StandIn.fetched, StandIn.error, StandIn.marks = [], None, {"generation": "1", "etag": "a"}
    return StandIn


def test_nothing_is_read_ahead_and_only_a_new_generation_is_a_replacement(system):
    file = remote_file("standin://bucket/a")
    system.marks["etag"] = "new metadata"
    read_apart(file)
    assert system.fetched == [100] * 8
    system.marks["generation"] = "2"
    with pytest.raises(StorageError, match="it has been replaced"):
        file.read(0, 1)


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o/a\nNo access"), HttpError("Anonymous caller, 401")])
def test_a_refusal_as_gcsfs_raises_it_is_not_tried_again(system, error):
    system.error = error
    with pytest.raises(StorageError, match="access is denied"):
        remote_file("standin://bucket/a").read(0, 1)
    assert len(system.fetched) == 1


class Listing(StandIn):
    """It answers from a listing if it has kept one, and else asks about the one object, as gcsfs does."""

    protocol = "listing"

    def info(self, path, **_):
        return self.dircache["listed"] if "listed" in self.dircache else super().info(path)

    def invalidate_cache(self, path=None):
        self.dircache.clear()


@pytest.mark.parametrize("span", [range(4), None])
def test_a_kept_listing_does_not_vouch_for_a_replacement(system, span):
    fsspec.register_implementation("listing", Listing, clobber=True)
    file = remote_file("listing://bucket/a")
    listing = file.path.remote.client.system
    listing.dircache["listed"] = listing.info("set/a.tar")
    system.marks["generation"] = "2"
    [outcome] = file.path.remote.read_all([Read(str(file.path), file.stamp, span)])
    assert "it has been replaced" in str(outcome)


def test_a_folder_is_not_listed_for_each_read(system, monkeypatch):
    class Lister(Listing):
        def info(self, path, **_):
            if "listed" not in self.dircache:
                listings.append(path)
                self.dircache["listed"] = super().info(path)
            return self.dircache["listed"]

    listings = []
    monkeypatch.setattr("feedline.storage.network.clients._SECONDS_OF_A_LISTING", 600)
    fsspec.register_implementation("lister", Lister, clobber=True)
    read_apart(remote_file("lister://set/a.tar"))
    assert len(listings) == 1
