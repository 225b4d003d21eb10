"""Tar shards over HTTP and S3 with 30 ms added to each request, and on a stand-in for the Hub."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks import photo_data, photo_peers
from benchmarks.harness import Pass, median_ratio, print_table
from benchmarks.photo_data import first_pass

# By its folder, as some peers install a package called `tests`.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers
from support.hub import NAME, Hub

_COUNT, _ROUNDS = 3840, 5
_FOR_SMALL_READS = ("--buffer-size", "0", "--vfs-read-chunk-size", "0", "--vfs-read-wait", "0", "--no-checksum")
"""Options for rclone, which otherwise lists the folder and reads ahead for each request."""
_ECHO = "/usr/lib/nginx/modules/ngx_http_echo_module.so"
_DELAYED = """
    location ~ ^/slow(/.*) { echo_sleep 0.03; echo_exec /plain$1; }
    location /plain/ { alias FOLDER/; }
    location /bucket { echo_sleep 0.03; echo_exec @rclone; }
    location @rclone {
        proxy_pass http://rclone; proxy_http_version 1.1; proxy_set_header Connection "";
        proxy_set_header Host $http_host; proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;
    }
"""


def run(folder: Path) -> None:
    if not (servers.program("nginx") and servers.program("rclone") and Path(_ECHO).exists()):
        return print("\nSkipped: the remote suite needs rclone, and Debian's nginx-light with its echo module.")
    os.environ["no_proxy"] = "127.0.0.1"
    bucket = folder.absolute() / "bucket"
    bucket.mkdir(exist_ok=True)
    local = photo_data.shards(bucket, _COUNT)
    with tempfile.TemporaryDirectory() as work:
        with _delayed(bucket) as address, _delayed(bucket, _FOR_SMALL_READS) as tuned:
            _compare(local, address, tuned, Path(work))
        _count_at_the_hub(bucket, Path(work))


@contextmanager
def _delayed(bucket: Path, *rclone_options: tuple[str, ...]) -> Iterator[str]:
    """The address of nginx, with rclone behind it."""
    with tempfile.TemporaryDirectory() as work, servers.s3(bucket.parent, *rclone_options) as rclone:
        upstream = f"upstream rclone {{ server {rclone.removeprefix('http://')}; keepalive 256; }}"
        locations = _DELAYED.replace("FOLDER", str(bucket.parent))
        with servers.nginx(bucket, work, f"load_module {_ECHO};", locations, upstream) as address:
            yield address


def _compare(local: list[str], address: str, tuned: str, work: Path) -> None:
    """nginx answers S3's requests too, without checking them. That shows the client alone, as rclone is as costly."""
    names, ours = [Path(path).name for path in local], partial(first_pass, folder=work)
    web, s3 = ([f"{root}/{name}" for name in names] for root in (f"{address}/slow/bucket", "s3://bucket"))
    of_rclone, of_nginx = ({"storage_options": servers.s3_options(each)} for each in (address, f"{address}/slow"))
    rows = []
    for name, source, options in (("Local", local, {}), ("HTTP", web, {}), ("S3", s3, of_rclone)):
        rows.append([name, *(_seconds(photo_data.module(source, work, **options).setup) for _ in range(2))])
    print_table(f"`setup` with {_COUNT:,} photographs in 6 shards", ["From", "Scanning", "Indexed"], rows)
    shuffled = {
        "HTTP": partial(ours, web, shuffle=True),
        "Local": partial(ours, local, shuffle=True),
        "S3 from rclone": partial(ours, s3, shuffle=True, **of_rclone),
        "S3 from tuned rclone": partial(ours, s3, shuffle=True, storage_options=servers.s3_options(tuned)),
        "S3 from nginx": partial(ours, s3, shuffle=True, **of_nginx),
    }
    contenders = shuffled | {
        "HTTP, blocks": partial(ours, web, shuffle="blocks"),
        "HTTP, `webdataset` in stored order": partial(photo_peers.webdataset, web, shuffled=False),
        "S3 from rclone, blocks": partial(ours, s3, shuffle="blocks", **of_rclone),
    }
    pairs = [(name, "Local") for name in list(contenders)[2:]]
    photo_data.compare_on_photographs("Tar shards", contenders, pairs=pairs, rounds=_ROUNDS)
    _compare_cpu({name: prepare() for name, prepare in shuffled.items()})


def _compare_cpu(passes: dict[str, Pass]) -> None:
    spent: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(_ROUNDS):
        for name, one_pass in passes.items():
            before = _cpu_seconds()
            count = sum(len(labels) for _, labels in one_pass())
            spent[name].append((_cpu_seconds() - before) / count)
    rows = []
    for name, seconds in spent.items():
        beside = median_ratio(seconds, spent["Local"])
        rows.append([name, f"{statistics.median(seconds) * 1000:.2f}", "" if name == "Local" else beside])
    print_table("The client's CPU time, with its workers'", ["From", "Milliseconds an image", "Beside local"], rows)


def _cpu_seconds() -> float:
    """The processor time of this process and its children, ended or not, except the servers."""
    seconds, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if process.name() not in ("nginx", "rclone"):
                times = process.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def _count_at_the_hub(bucket: Path, work: Path) -> None:
    def row(stage: str) -> list[str]:
        counts = hub.calls("revision") + hub.calls("tree"), hub.calls("resolve"), len(hub.cdn.log)
        cells = [stage, *(f"{count:,}" for count in counts), f"{sum(hub.cdn.sent) / size:.2f}x"]
        for record in (hub.site.log, hub.cdn.log, hub.cdn.sent):
            record.clear()
        return cells

    size, rows = sum(len(file) for file, _ in photo_data.copies(_COUNT)), []
    with Hub() as hub:
        hub.push(bucket)
        for stage in ("The first `setup`", "A later `setup`"):
            data = photo_data.module(f"hf://datasets/{NAME}/*.tar", work, shuffle=True, storage_options=hub.options)
            data.setup()
            rows.append(row(stage))
        for _ in data.train_dataloader():
            pass
        rows.append(row("An epoch"))
    header = ["Stage", "Calls to the API", "Links resolved", "Requests to the CDN", "Of the photographs' bytes"]
    print_table("A stand-in for the Hub", header, rows)


def _seconds(work: Callable[[], None]) -> str:
    start = time.perf_counter()
    work()
    return f"{time.perf_counter() - start:.1f} s"
