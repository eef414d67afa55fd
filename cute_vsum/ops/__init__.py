"""How autograd, torch.func, torch.compile and export see a sum."""

from cute_vsum.ops import exact_states, registration

registration.register_operators()
exact_states.register_operators()
