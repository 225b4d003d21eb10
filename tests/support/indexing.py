"""Indexing on processes, for sets that are too small to pay for them."""

from feedline.storage import indexing


def fork_to_index(monkeypatch):
    """Returns a list that gets the number of processes of each pass that forks."""
    forks, spread = [], indexing.map_on_processes

    def noted(function, jobs, workers):
        forks.append(workers)
        return spread(function, jobs, workers)

    monkeypatch.setattr(indexing, "map_on_processes", noted)
    monkeypatch.setattr(indexing, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(indexing, "SECONDS_A_PROCESS", 1e-9)
    monkeypatch.setattr(indexing, "_TASK_SECONDS", 1e-3)
    monkeypatch.setattr(indexing, "scanning_threads", lambda: 0)
    return forks
