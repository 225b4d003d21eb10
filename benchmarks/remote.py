"""Tar shards over HTTP with 30 ms added to each request, and from an S3 server. Both run on this machine's cores."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import photo_data, photo_peers
from benchmarks.harness import print_table
from benchmarks.photo_data import first_pass
from tests.support import servers

_COUNT = 3840
_ECHO = "/usr/lib/nginx/modules/ngx_http_echo_module.so"
_DELAYED = "location ~ ^/slow(/.*) { echo_sleep 0.03; echo_exec $1; }"


def run(folder: Path) -> None:
    if not (servers.program("nginx") and servers.program("rclone") and Path(_ECHO).exists()):
        return print("\nSkipped: the remote suite needs rclone, and Debian's nginx-light with its echo module.")
    (bucket := folder.absolute() / "bucket").mkdir(exist_ok=True)
    local = photo_data.shards(bucket, _COUNT)
    with (
        tempfile.TemporaryDirectory() as work,
        servers.nginx(bucket, work, f"load_module {_ECHO};", _DELAYED) as address,
        servers.s3(bucket.parent) as endpoint,
    ):
        web, s3 = ([f"{root}/{Path(path).name}" for path in local] for root in (f"{address}/slow", "s3://bucket"))
        keys, ours = {"storage_options": servers.s3_options(endpoint)}, partial(first_pass, folder=Path(work))
        rows = []
        for name, source, options in (("Local", local, {}), ("HTTP", web, {}), ("S3", s3, keys)):
            rows.append([name, *(_seconds(photo_data.module(source, Path(work), **options).setup) for _ in range(2))])
        print_table(f"`setup` with {_COUNT:,} photographs in 6 shards", ["From", "Scanning", "Indexed"], rows)
        contenders = {
            "HTTP": partial(ours, web),
            "Local": partial(ours, local),
            "HTTP, blocks": partial(ours, web, shuffle="blocks"),
            "HTTP, `webdataset` in stored order": partial(photo_peers.webdataset, web, shuffled=False),
            "S3": partial(ours, s3, **keys),
            "S3, blocks": partial(ours, s3, shuffle="blocks", **keys),
        }
        pairs = [(name, "Local") for name in list(contenders)[2:]]
        photo_data.compare_on_photographs("Tar shards", contenders, pairs=pairs, rounds=5)


def _seconds(work: Callable[[], None]) -> str:
    start = time.perf_counter()
    work()
    return f"{time.perf_counter() - start:.1f} s"
