"""What must move with an image."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Targets:
    """The keys of a sample that follow its image's geometry, and never its colours.

    Args:
        has_mask: Whether "mask" holds class numbers.
        mask_fill: What the mask gets where a transform pads. None leaves that to the transform.
        blended: Second images that are resampled as the first is, such as a clean target.
        unblended: Second images whose values must not be mixed, such as a depth map. They are padded with 0.
        whites: The value of white in each second image of 9 to 16 bits.
    """

    has_mask: bool = False
    mask_fill: int | None = None
    blended: tuple[str, ...] = ()
    unblended: tuple[str, ...] = ()
    whites: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def keys(self) -> tuple[str, ...]:
        images = (*self.blended, *self.unblended)
        return ("mask", *images) if self.has_mask else images

    def __bool__(self) -> bool:
        return bool(self.keys)
