"""Sets of rows of different sizes, stored end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feedline.kernels.narrow_rows import numbered, set_numbers, suits_kernels


@dataclass(eq=False)  # not frozen, or Lightning could not cast it
class Ragged:
    """One set of rows for each sample. Empty sets are fine. Only `unbind` and `padded` wait for a GPU.

    Args:
        values: [sum of counts, ...]
        counts: int64 [B]
    """

    values: Tensor
    counts: Tensor

    def __post_init__(self) -> None:
        if isinstance(self.counts, Tensor) and self.counts.is_floating_point():
            raise ValueError(f"Ragged's counts must be integers, not {self.counts.dtype}.")
        self.counts = torch.as_tensor(self.counts, dtype=torch.int64, device=self.values.device)
        if self.values.ndim == 0 or self.counts.ndim != 1:
            raise ValueError(f"Ragged takes [rows, ...] and [B], not {self.values.shape} and {self.counts.shape}.")
        if self.counts.is_cpu:  # elsewhere, looking would wait for the device
            counts = self.counts.tolist()
            if sum(counts) != len(self.values) or min(counts, default=0) < 0:
                raise ValueError(f"The counts {counts} do not add up to the {len(self.values)} rows of values.")

    @classmethod
    def from_sets(cls, sets: Sequence[Tensor]) -> "Ragged":
        return cls(torch.cat(list(sets)), torch.tensor([rows.shape[0] for rows in sets]))

    @classmethod
    def unchecked(cls, values: Tensor, counts: Tensor) -> "Ragged":
        """Makes one from counts that are right by construction. Checking costs as much as a small batch."""
        ragged = cls.__new__(cls)
        ragged.values, ragged.counts = values, counts
        return ragged

    def __len__(self) -> int:
        return self.counts.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __getitem__(self, sample: int) -> Tensor:
        return self.unbind()[sample]

    @property
    def batch(self) -> Tensor:
        """int64 [rows]: each row's sample number, as PyG wants."""
        return set_numbers(self.counts, self.values.shape[0])

    @property
    def offsets(self) -> Tensor:
        """int64 [B + 1]: set n is `values[offsets[n] : offsets[n + 1]]`."""
        return torch.nn.functional.pad(self.counts.cumsum(0), (1, 0))

    def unbind(self) -> tuple[Tensor, ...]:
        """Each set, as a view."""
        return self.values.split_with_sizes(self.counts.tolist())

    def padded(self, pad_value: float = 0) -> Tensor:
        """[B, largest count, ...]"""
        longest = int(self.counts.max()) if len(self) else 0
        result = self.values.new_full((len(self), longest, *self.values.shape[1:]), pad_value)
        result[torch.arange(longest, device=self.counts.device) < self.counts[:, None]] = self.values
        return result

    def with_batch_column(self) -> Tensor:
        """[rows, 1 + columns] with the sample number first, as MinkowskiEngine and spconv want."""
        if self.values.ndim != 2:
            raise ValueError(f"A batch column needs values of [rows, columns], not {tuple(self.values.shape)}.")
        dtype = self.values.dtype
        if len(self) - 1 > (2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max):
            raise ValueError(f"{dtype} cannot number {len(self)} samples exactly. Convert with .to() first.")
        if suits_kernels(self.values):
            return numbered(self.values, self.counts)
        return torch.cat([self.batch.to(self.values.dtype)[:, None], self.values], dim=1)

    def to(self, *arguments: Any, **keywords: Any) -> "Ragged":
        """Like `Tensor.to`. A dtype applies to the values only.

        Given only a CUDA device, as by Lightning, it does not wait for the copy, just as Lightning's tensors do not.
        """
        if len(arguments) == 1 and isinstance(arguments[0], torch.device) and arguments[0].type == "cuda":
            keywords.setdefault("non_blocking", True)
        values = self.values.to(*arguments, **keywords)
        towards_gpu = not values.is_cpu and keywords.get("non_blocking", False)
        return Ragged(values, self.counts.to(values.device, non_blocking=towards_gpu))

    def cpu(self) -> "Ragged":
        return self.to("cpu")

    def detach(self) -> "Ragged":
        return Ragged(self.values.detach(), self.counts)

    def pin_memory(self) -> "Ragged":
        return Ragged(self.values.pin_memory(), self.counts.pin_memory())
