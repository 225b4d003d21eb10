"""What `DatasetDataModule` costs over a stock `DataLoader`, on one dataset with torchvision's transforms."""

from functools import partial
from pathlib import Path

from benchmarks import image_data
from benchmarks.harness import Pass, compare
from benchmarks.image_data import WORKERS, Records
from benchmarks.raw_images import BATCH_SIZE, PAD, planes, torchvision_records
from feedline.datamodules import DatasetDataModule

COUNT = 10_000


def run(folder: Path) -> None:
    path = image_data.raw_database(folder, COUNT)
    records, stored = torchvision_records(path), Records(path, planes)

    def feedline() -> Pass:
        loader = DatasetDataModule(train=records, batch_size=BATCH_SIZE, num_workers=WORKERS).train_dataloader()
        return lambda: loader

    compare(
        f"{COUNT:,} raw 3x32x32 records through torchvision; batch {BATCH_SIZE}; {WORKERS} persistent workers",
        {"DatasetDataModule": feedline, "DataLoader": partial(image_data.dataloader_pass, records, BATCH_SIZE)},
        count=lambda batch: len(batch[1]),
        check=lambda _, batch: image_data.check_augmented(batch, lambda index: stored[index][0], 32, PAD),
        unit="images",
    )
