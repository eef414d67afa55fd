"""Sums tensors that have memory, now. Every entry point ends here."""

from cute_vsum.runtime import call, groups, lists

Prepared = call.Call | call.RowsCall | groups.GroupsCall | lists.ListCall

# For each `Options.form`, the module with its `prepared` and `run`.
FORMS = {"one": call, "groups": groups, "all": lists, "each": lists}
