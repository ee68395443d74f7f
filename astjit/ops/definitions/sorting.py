"""Sorting, searching, counting and selecting by value."""

from astjit.ops.registry import after, declare

declare("paddle", "bucketize msort searchsorted")
declare("paddle", "argsort kthvalue median mode nanmedian sort topk", sized_by=after(1))
declare("paddle", "nanquantile quantile", fallible=True, sized_by=(2, "axis", "dim"))
declare("paddle", "histogram histogram_bin_edges histogramdd", fallible=True, sized_by=(1, "bins"))
declare("paddle", "argwhere masked_select nonzero unique unique_consecutive", sized_by_values=True)
declare("paddle", "bincount", sized_by_values=True, fallible=True)
declare("_C_ops", "argsort")
declare("_legacy_C_ops", "argsort")
