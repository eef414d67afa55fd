"""How autograd, torch.func, torch.compile and export see a sum."""

from cute_vsum.interop import exact_states, registration

registration.register_operators()
exact_states.register_operators()
