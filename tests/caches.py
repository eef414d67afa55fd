"""Control over what the runtime remembers, so that a test can be cold or warm."""

from cute_vsum.runtime import cache, typed

# A shape gets a call of its own when it comes for the second time, so the third is the first that is served.
CALLS_TO_WARM = 3


def forget():
    cache.clear()
    typed.shared_launcher.cache_clear()


def warm(function, *arguments, **options):
    return [function(*arguments, **options) for _ in range(CALLS_TO_WARM)][-1]
