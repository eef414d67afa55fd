"""Control over what the runtime remembers, so that a test can be cold or warm."""

from cute_vsum.runtime import call, groups, lists, options, recipe

# A call is kept when it comes for the second time, so the third is the first that is served.
CALLS_TO_WARM = 3


def forget():
    for cache in (
        call._by_shape,
        call._by_rank,
        groups._layouts,
        lists._calls,
        recipe._recipes,
        options._known,
    ):
        cache.clear()


def warm(function, *arguments, **options):
    return [function(*arguments, **options) for _ in range(CALLS_TO_WARM)][-1]
