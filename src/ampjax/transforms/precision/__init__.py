"""Mixed precision: `Plan` decides, `apply` carries it out."""

from ampjax.transforms.precision.bias_gradients import share_cotangents
from ampjax.transforms.precision.plan import Plan
from ampjax.transforms.precision.projections import fold_into_projections
from ampjax.transforms.precision.rewrite import apply

__all__ = ["Plan", "apply", "fold_into_projections", "share_cotangents"]
