"""Draws the picture on each source's page, by running the page's first example: `python docs/draw_previews.py`."""

import re
import tempfile
from contextlib import chdir
from pathlib import Path

from feedline.media import Image, Video

DOCS = Path(__file__).absolute().parent
SAMPLES = {"images": 4, "sequences": 4, "trajectories": 2, "episodes": 2, "point-clouds": 4, "voxels": 4, "scenes": 4}
SAMPLES["detection"] = 4
SAMPLES["video"] = 4


def draw(page: str, count: int) -> Image:
    names: dict = {}
    exec(re.findall(r"(?s)```python\n(.*?)```", (DOCS / f"{page}.md").read_text(encoding="utf-8"))[0], names)
    data = names["data"]
    size = len(data.dataset("train"))
    media = data.preview(data.batch("train", [number * size // count for number in range(count)], augment=True))
    shown = next(each for each in media.values() if isinstance(each, Image | Video))
    return shown if isinstance(shown, Image) else Image(shown.frames[len(shown.frames) // 2])


if __name__ == "__main__":
    for page, count in SAMPLES.items():
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            draw(page, count).save(DOCS / "pictures" / f"{page}.png")
