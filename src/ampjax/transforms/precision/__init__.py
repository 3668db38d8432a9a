"""Mixed precision: `Plan` decides, `apply` carries it out."""

from ampjax.transforms.precision.bias_gradients import share_cotangents
from ampjax.transforms.precision.early_casts import save_once
from ampjax.transforms.precision.plan import Plan
from ampjax.transforms.precision.projections import fold_into_projections
from ampjax.transforms.precision.rewrite import apply
from ampjax.transforms.precision.weight_reads import read_in_place

__all__ = ["Plan", "apply", "fold_into_projections", "read_in_place", "save_once", "share_cotangents"]
