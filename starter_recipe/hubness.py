"""Fitting `Hubness`, whose centres are each the mean of many photos or captions."""

import torch
from sklearn.cluster import KMeans

from modeling_uniter.model.aligned_scores import HUB_CENTRES, HUB_TEMPERATURE, Hubness

FLOOR_QUANTILE = 0.5


def fit_hubness(hubness: Hubness, vectors: torch.Tensor, crowd: torch.Tensor) -> None:
    """`vectors` are of the kind that it will be given, and `crowd` of the other kind."""
    clusters = KMeans(HUB_CENTRES, n_init=1, random_state=0).fit(crowd.numpy())
    centres, sizes = torch.from_numpy(clusters.cluster_centers_), torch.from_numpy(clusters.labels_).bincount()
    bias = HUB_TEMPERATURE * sizes.log()
    closeness = HUB_TEMPERATURE * ((vectors @ centres.T + bias) / HUB_TEMPERATURE).logsumexp(1)
    hubness.centres.weight.copy_(centres)
    hubness.centres.bias.copy_(bias - closeness.quantile(FLOOR_QUANTILE))
