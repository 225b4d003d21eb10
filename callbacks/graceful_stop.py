import os

from feedline.resuming.stopping import Stopper


class GracefulStop(Stopper):
    """On SIGTERM, SIGUSR1 or Ctrl-C at any rank, all finish the batch, save a checkpoint and exit.

    The exit is `SystemExit(128 + signal)`. A second Ctrl-C stops at once. Where Lightning would requeue a SLURM
    job, this does. It also saves before a failed read ends the run.

    A Trainer that saves checkpoints and is given a Feedline DataModule does all this by itself. Add the callback to
    choose the file, or for any other Trainer.

    Args:
        path: The checkpoint's file. By default `stopped.ckpt` beside the run's checkpoints, or under SLURM the
            file from which Lightning resumes by itself.
    """

    def __init__(self, path: str | os.PathLike | None = None) -> None:
        super().__init__(path)
