"""What a step makes of the entries that it drew: which grow older, which retire and which are dropped."""

import numpy as np

from feedline.kernels.jit import jit

NEVER = -1
NO_LIMIT = 2**62
FLAGS = ("complete", "done", "restart")


@jit
def age(
    phases: np.ndarray,
    completed_at: np.ndarray,
    slots: np.ndarray,
    sizes: np.ndarray,
    flags: np.ndarray,
    limits: tuple[int, int, int],
) -> tuple[np.ndarray, np.ndarray, int]:
    """Advance the first two, which go by slot. An entry that was drawn more than once follows its last copy.

    Args:
        flags: bool [len(FLAGS), samples]
        limits: `max_phase`, `settle_steps` and `max_size`.

    Returns:
        The samples whose entries stay, those whose entries leave, and how many of those are dropped.
    """
    (max_phase, settle_steps, max_size), complete, done, restart = limits, flags[0], flags[1], flags[2]
    stays, leaves, dropped = np.zeros(len(slots), np.bool_), np.zeros(len(slots), np.bool_), 0
    before = phases[slots]
    for sample, slot in enumerate(slots):
        phases[slot] = sample  # for now, to find each entry's last copy
    is_last = phases[slots] == np.arange(len(slots))
    for sample in range(len(slots)):
        if not is_last[sample]:
            continue
        slot, phase = slots[sample], before[sample] + 1
        completed = phase if complete[sample] and completed_at[slot] == NEVER else completed_at[slot]
        if restart[sample]:
            phase, completed = 0, NEVER
        retires = done[sample] or phase > max_phase or (completed != NEVER and phase - completed >= settle_steps)
        drops = not retires and not 0 < sizes[sample] <= max_size
        stays[sample], leaves[sample], dropped = not (retires or drops), retires or drops, dropped + drops
        phases[slot], completed_at[slot] = phase, completed
    return np.flatnonzero(stays), np.flatnonzero(leaves), dropped
