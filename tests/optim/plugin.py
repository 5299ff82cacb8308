"""What --plugin imports. Only launched ranks do, so that the tests' own tables stay as they are."""

import ringdance
from tests.optim.parts import Lion, SignCompression

ringdance.register_optimizer("lion", ringdance.OptimizerSpec(Lion, {"reference_lr": 0.5}))
ringdance.register_strategy("signs", SignCompression)
