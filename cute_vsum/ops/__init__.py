"""How autograd, torch.func, torch.compile and export see a sum."""

from cute_vsum.ops import adapters, registration

registration.register_operators()
adapters.register_adapters()
