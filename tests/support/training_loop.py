"""One rank of a DDP job that trains once with `evaluate` between its steps, and once without."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer

from rfs_dist import evaluate
from tests.support.inputs import get_sample_scores
from tests.support.models import build_book_model


def run_training(on_step_end):
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(build_book_model().train())
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for step in range(3):
        token_ids = torch.randint(1024, (2, 17))
        loss = torch.nn.functional.cross_entropy(model(token_ids[:, :-1]).mT, token_ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        on_step_end(step, model)
    return losses


def main(book_dir, data):
    tokenizer, scores = Qwen3Tokenizer(Path(book_dir) / "tokenizer-base.json"), []

    def record_scores(step, model):
        result = evaluate(model=model, tokenizer=tokenizer, data=data, limit=40)
        assert result.world_size == 2
        scores.append(get_sample_scores(result))
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), f"step{step}.pth")

    dist.init_process_group("gloo")
    losses = {
        "losses_with": run_training(record_scores),
        "losses_without": run_training(lambda *_: None),
    }
    print(json.dumps({**losses, "scores": scores}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
