"""Control over what the runtime remembers, so that a test can be cold or warm."""

from cute_vsum.runtime import cache, typed
from cute_vsum.runtime.sorting import Sorter

# A shape gets a call of its own when it comes for the second time, so the third is the first that is served.
CALLS_TO_WARM = 3


def forget():
    cache.clear()
    typed.shared_launcher.cache_clear()


def warm(function, *arguments, **options):
    return [function(*arguments, **options) for _ in range(CALLS_TO_WARM)][-1]


def new_sorts(monkeypatch):
    """Return a list that gains an entry for each sort that is not a kept one."""
    made, sort = [], Sorter.sort

    def counted(sorter, index, address, kept=None, carried=0):
        before = [known for known, _ in (kept or {}).values()]
        found = sort(sorter, index, address, kept, carried)
        made.extend([1] * all(found is not known for known in before))
        return found

    monkeypatch.setattr(Sorter, "sort", counted)
    return made
