import pytest

from rfs_dist.checkpoint_order import sort_by_step


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("zero step1000 step50 base", "zero step50 step1000 base"),
        ("q.pth q-step00100.pth q-step00050.pth", "q-step00050.pth q-step00100.pth q.pth"),
        ("b/checkpoint-90/ b/checkpoint-100 a/checkpoint-5", None),
        ("model_1000.pt model_50.pt", "model_50.pt model_1000.pt"),
        ("qwen qwen-step100", None),
        ("exp_7 exp_3 seed-42 seed-7 v10 v9", None),
        ("h/last.pth h/step100.pth", "h/step100.pth h/last.pth"),
        ("ckpt_1000 ckpt_final ckpt_500", "ckpt_500 ckpt_1000 ckpt_final"),
        ("step1000-tokens4B step500-tokens2B", "step500-tokens2B step1000-tokens4B"),
        ("epoch=10-loss=0.1 epoch=2-loss=0.35", "epoch=2-loss=0.35 epoch=10-loss=0.1"),
        ("m1000.pt m50.pt step2k step500", "m50.pt m1000.pt step500 step2k"),
        ("1000/model 200/model n_1000.0 n_500.0", "200/model 1000/model n_500.0 n_1000.0"),
        ("llama-13b llama-7b qwen3 qwen2", None),
    ],
)
def test_only_names_that_differ_in_step_are_reordered(names, expected):
    assert sort_by_step(names.split()) == (expected or names).split()
