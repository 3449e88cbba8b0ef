"""The embedding as a scikit-learn transformer, and as part of a torch graph."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.utils import get_tags

import mf_scale as mf

SETS = np.random.default_rng(0).normal(size=(4, 3, 2))


def test_it_can_give_a_frame_with_named_columns():
    embedding = clone(mf.MeanEmbedding(4).set_output(transform="pandas"))
    found = embedding.fit_transform(pd.Series(list(SETS), index=[*"wxyz"]))
    assert list(found.index) == [*"wxyz"]
    assert (
        list(found)
        == list(embedding.get_feature_names_out())
        == [f"meanembedding{k}" for k in range(4)]
    )
    assert_allclose(found, mf.MeanEmbedding(4).fit(SETS).transform(populations=SETS))


@pytest.mark.parametrize("dtype", ["auto", "float64"])
def test_its_tags_are_true(dtype):
    tags = get_tags(embedding := mf.MeanEmbedding(4, dtype=dtype))
    assert (tags.input_tags.two_d_array, tags.input_tags.three_d_array) == (False, True)
    assert tags.transformer_tags.preserves_dtype == [embedding.fit_transform(SETS).dtype.name]


@pytest.mark.parametrize(
    "container",
    [
        lambda x: x,
        lambda x: [x[0], x[1, :1], x[2].flip(0)],
        lambda x: mf.Populations(x.flatten(0, 1), [0, 5, 12], weights=np.arange(12))[[1, 0]],
    ],
)
def test_gradients_match_finite_differences(container):
    embedding = mf.MeanEmbedding(8, dtype="float64").fit(SETS)
    agents = torch.tensor(SETS, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: embedding.transform(container(x)), agents)


def test_gradients_are_never_dropped_silently():
    embedding, agents = mf.MeanEmbedding("exact").fit(SETS), torch.tensor(SETS, requires_grad=True)
    with pytest.raises(mf.InputError, match="detach the populations"):
        embedding.transform(agents).sum().backward()
    with torch.no_grad():
        assert_allclose(embedding.transform(agents), embedding.transform(SETS))
