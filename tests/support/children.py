"""Child processes that start in a moment, as they fork from a server that has imported Feedline."""

import multiprocessing
import os
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["warm_fork_server"])
# The server does not inherit sys.path.
_PATHS = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("preload"))]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


def start(function, *arguments):
    """The process, and a connection that gets what `function` yields."""
    ours, theirs = CONTEXT.Pipe(duplex=False)
    (process := CONTEXT.Process(target=_run, args=(function, arguments, dict(os.environ), theirs))).start()
    theirs.close()
    return process, ours


def results(function, *arguments, seconds=60):
    """All that `function` yields in a child, which must end well and never be silent for longer than `seconds`."""
    (process, connection), found = start(function, *arguments), []
    try:
        while connection.poll(seconds):
            found.append(connection.recv())
        raise AssertionError(f"hung after {found[-1:]}")
    except EOFError:
        process.join()
        assert process.exitcode == 0, f"exit code {process.exitcode} after {found[-1:]}"
        return found
    finally:
        process.kill()


def _run(function, arguments, environment, connection):
    os.environ.update(environment)
    for result in function(*arguments):
        connection.send(result)
