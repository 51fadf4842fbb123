from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_worker.kv_cache.plan import CacheGroup, plan_cache
from tercet_worker.kv_cache.spec import FullAttentionSpec, LatentSpec, SlidingWindowSpec, StateSpec

FULL, SLIDING = FullAttentionSpec(16, 128), SlidingWindowSpec(16, 128, 1024)
DELTA_NET = StateSpec(((3, 8192), (32, 128, 128)))


def tokens_in(num_bytes, specs, context_len):
    plan = plan_cache([specs], 32, 2, context_len)
    return plan.num_tokens(num_bytes // plan.page_bytes(specs, 2), context_len)


def test_layers_that_keep_every_token_are_one_group_whose_page_is_a_block():
    specs = [FULL, FullAttentionSpec(2, 64), LatentSpec(576, 128), SLIDING]
    plan = plan_cache([specs], 32, 2, 1024)
    assert plan.groups == (CacheGroup(),)
    assert plan.page_bytes(specs, 2) == 32 * 2 * (2 * 2 * 16 * 128 + 2 * 2 * 64 + 576 + 128)
    assert (plan.pages_holding(77, 77), plan.num_tokens(77, 1000), plan.longest(7, 1000)) == (77, 77 * 32, 7 * 32)


def test_five_sliding_layers_in_six_hold_over_four_times_the_tokens_at_sixteen_windows():
    sliding, full = (tokens_in(20 << 30, specs * 10, 16 * 1024) for specs in ([SLIDING] * 5 + [FULL], [FULL] * 6))
    assert 4 * full < sliding < 6 * 16 / (16 + 5) * full


def test_a_model_of_windows_or_of_states_has_no_longest_sequence():
    for spec, num_pages in ((SLIDING, 33), (DELTA_NET, 2)):
        plan = plan_cache([[spec]], 32, 2, 10**6)
        assert plan.longest(num_pages, 10**6) == 10**6 > 2000 > plan.longest(num_pages - 1, 10**6)
    assert plan_cache([[SLIDING]], 32, 2, 10**6, whole_prompts=True).longest(40, 10**6) == 40 * 32


def test_stages_share_their_block_ids_and_each_has_pages_of_its_own_size():
    stages = [[DELTA_NET] * 3 + [FULL], [DELTA_NET], [FULL, SLIDING], []]
    plan = plan_cache(stages, 32, 2, 8192)
    assert [plan.group_of(spec) for spec in (FULL, SLIDING, DELTA_NET)] == [0, 1, 2]
    first, second, _, empty = (plan.page_bytes(specs, 2) for specs in stages)
    assert first > 2.5 * second > 100 * empty > 0


@settings(max_examples=100)
@given(st.integers(1, 80), st.integers(1, 80), st.integers(1, 80), st.integers(1, 16))
def test_every_group_fills_most_of_a_page(num_full, num_sliding, num_states, heads):
    specs = [FullAttentionSpec(heads, 128)] * num_full + [SLIDING] * num_sliding + [DELTA_NET] * num_states
    plan = plan_cache([specs], 32, 2, 8192)
    page, sizes = plan.page_bytes(specs, 2), plan.block_bytes(specs, 2)
    assert page < 6 * max(sizes)
    for size, group in zip(sizes, plan.groups, strict=True):
        assert page % (128 * group.blocks_per_page) == 0
        assert 0.75 * page < size * group.blocks_per_page <= page
