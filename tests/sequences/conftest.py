import numpy as np
import pytest
import soundfile

from feedline.datamodules import Feature

NAMES = ["a, b", "dog_1", "sub/café", "z"]


class Vocoder:
    """Audio with frames of 4 samples, a little shorter than its features."""

    def __init__(self, folder):
        random, self.folder, self.names, self.stored = np.random.default_rng(0), folder, NAMES, {}
        for name, frames in zip(NAMES, (25, 12, 31, 18), strict=True):
            self.stored[name] = {
                "mel": random.normal(3, 2, (frames + 1, 3)).astype("<f4"),
                "f0": (random.uniform(100, 200, (frames + 1, 1)) * (random.random((frames + 1, 1)) < 0.6)).astype(
                    "<f4"
                ),
                "speaker": random.normal(size=2).astype("<f4"),
                "wav": random.integers(-32768, 32767, (frames * 4 + 3, 1), np.int16),
            }
            for kind in ("mel", "f0", "speaker", "wav"):
                (folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            self.stored[name]["mel"].tofile(folder / f"mel/{name}.mfbsp")
            self.stored[name]["f0"].tofile(folder / f"f0/{name}.f0")
            np.save(folder / f"speaker/{name}.npy", self.stored[name]["speaker"])
            soundfile.write(folder / f"wav/{name}.wav", self.stored[name]["wav"], 8000)

    def options(self, normalize=False):
        kinds = (("mel", ".mfbsp", 3), ("f0", ".f0", 1), ("speaker", ".npy", 2))
        inputs = [Feature(self.folder / kind, ext, dim, 4, normalize) for kind, ext, dim in kinds]
        return {"train": NAMES, "inputs": inputs, "outputs": [Feature(self.folder / "wav", ".wav")]}

    def expected(self, name):
        stored = self.stored[name]
        frames = len(stored["wav"]) // 4
        inputs = np.hstack([stored["mel"][:frames], stored["f0"][:frames], np.tile(stored["speaker"], (frames, 1))])
        return inputs, stored["wav"][: frames * 4] / np.float32(32768)


@pytest.fixture
def vocoder(tmp_path):
    return Vocoder(tmp_path)
