"""--random_sample draws an unbiased, stratified sample that depends only on the seed."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from rfs_dist.data import Example, Subset
from rfs_dist.data.dataset import draw_sample
from tests.support.inputs import load


def build_pools(sizes):
    subsets = [Subset(f"s{index}") for index in range(len(sizes))]
    return {
        subset: [Example(subset, index, "Q", ("a", "b"), 0) for index in range(size)]
        for subset, size in zip(subsets, sizes, strict=True)
    }


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 99), st.integers(0, 9))
def test_each_subject_gets_its_quota(sizes, count, seed):
    pools, count = build_pools(sizes), min(count, sum(sizes))
    sample = draw_sample(pools, count, seed)
    assert len(set(sample)) == len(sample) == count
    quotas = Counter(example.subset for example in sample)
    assert all(abs(quotas[s] - count * len(pool) / sum(sizes)) < 1 for s, pool in pools.items())
    assert set(draw_sample(dict(reversed(pools.items())), count, seed)) == set(sample)


def test_examples_are_drawn_uniformly():
    pools = build_pools([30, 17, 2, 1])  # the small subsets' quotas round to 0
    counts = Counter(example for seed in range(2000) for example in draw_sample(pools, 4, seed))
    assert len(counts) == 50 and chisquare(list(counts.values())).pvalue > 0.01


def test_sample_depends_only_on_the_seed():
    first = load(data="sample", random_sample=10)
    assert (len(first.examples), first.population_size) == (10, 40)
    assert load(data="sample", random_sample=10, protocol="cloze").examples == first.examples
    assert load(data="sample", random_sample=10, seed=1).examples != first.examples
    assert load(data="sample", random_sample=99).population_size is None
