"""From packed frames to a padded batch, writing each value once."""

from functools import partial

import numpy as np

from feedline.kernels.jit import jit


@jit
def look_up(segments: np.ndarray, resolution: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Each segment's (utterance, first frame, frames), the frames again, and the most of them."""
    spans = segments.copy()
    for row in range(len(spans)):
        spans[row, 1] //= resolution
        spans[row, 2] //= resolution
    return spans, spans[:, 2].copy(), spans[:, 2].max()


@partial(jit, nogil=True)
def fill_feature(
    batch: np.ndarray, first_dim: int, spans: np.ndarray, rows: np.ndarray, offsets: np.ndarray, terms: np.ndarray
) -> None:
    """Write `(row * terms[0] - terms[1]) / terms[2]` for the utterances that `rows` holds."""
    scale, mean, std = terms[0], terms[1], terms[2]
    for sample in range(len(spans)):
        utterance, start, frames = spans[sample]
        stored = rows[offsets[utterance] : offsets[utterance + 1]]
        if len(stored) > 1 and batch.shape[2] == 1:  # a waveform: one flat run, which vectorises
            source, target = stored[start : start + frames].ravel(), batch[sample].ravel()
            gain, centre, spread = scale[0], mean[0], std[0]
            if centre == 0 and spread == 1:
                for step in range(frames):
                    target[step] = np.float32(source[step]) * gain
            else:
                for step in range(frames):
                    target[step] = (np.float32(source[step]) * gain - centre) / spread
        elif len(stored):
            for frame in range(frames):
                source, target = stored[start + frame if len(stored) > 1 else 0], batch[sample, frame, first_dim:]
                for dim in range(len(source)):
                    target[dim] = (np.float32(source[dim]) * scale[dim] - mean[dim]) / std[dim]


@partial(jit, nogil=True)
def fill_padding(batch: np.ndarray, mask: np.ndarray, lengths: np.ndarray, pad_value: float) -> None:
    for sample, frames in enumerate(lengths):
        tail, real, padded = batch[sample, frames:].ravel(), mask[sample, :frames], mask[sample, frames:]
        for place in range(len(tail)):
            tail[place] = pad_value
        for place in range(len(real)):
            real[place] = True
        for place in range(len(padded)):
            padded[place] = False
