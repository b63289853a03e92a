"""The generation baselines. Each `build_*` returns a function that completes a batch of texts."""

import json
import time
from pathlib import Path

import torch
import transformers
from reasoning_from_scratch import ch02, qwen3, qwen3_batched


def _load_book_model(model_class, model_directory, device):
    model = model_class(qwen3.QWEN_CONFIG_06_B)
    model.load_state_dict(torch.load(Path(model_directory).parent / "qwen3-0.6B-base.pth"))
    return model.to(device).eval()


def _load_transformers_model(model_directory, device):
    model_class = transformers.AutoModelForCausalLM
    return model_class.from_pretrained(model_directory, dtype=torch.bfloat16).to(device)


def build_book_loop(model_directory, device, tokenizer, new_tokens):
    model = _load_book_model(qwen3.Qwen3Model, model_directory, device)

    def generate_texts(texts):
        for text in texts:
            token_ids = torch.tensor([tokenizer.encode(text)], device=device)
            list(
                ch02.generate_text_basic_stream_cache(
                    model, token_ids, new_tokens, tokenizer.eos_token_id
                )
            )

    return generate_texts


def build_book_batched(model_directory, device, tokenizer, new_tokens):
    model = _load_book_model(qwen3_batched.Qwen3Model, model_directory, device)

    @torch.inference_mode()
    def generate_texts(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        qwen3_batched.generate_text_basic_batched_cache_stop(
            model, batch.input_ids, new_tokens, tokenizer.eos_token_id, batch.attention_mask
        )

    return generate_texts


def build_generate(model_directory, device, tokenizer, new_tokens):
    model = _load_transformers_model(model_directory, device)

    def generate_texts(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)

    return generate_texts


def build_generate_batch(model_directory, device, tokenizer, new_tokens):
    model = _load_transformers_model(model_directory, device)
    generation_config = transformers.GenerationConfig(
        max_new_tokens=new_tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id
    )

    def generate_texts(texts):
        token_ids = tokenizer(texts).input_ids
        num_blocks = (
            sum(-(-(len(prompt_ids) + new_tokens) // 32) for prompt_ids in token_ids) * 5 // 4
        )
        batching_config = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=num_blocks, max_batch_tokens=512
        )
        outputs = model.generate_batch(token_ids, generation_config, batching_config, warmup=False)
        assert len(outputs) == len(texts) and not any(item.error for item in outputs.values())

    return generate_texts


def build_lm_eval(model_directory, device, tokenizer, new_tokens):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    lm = HFLM(model_directory, device=device, dtype="bfloat16")

    def generate_texts(texts):
        lm.batch_size_per_gpu, options = len(texts), {"until": [], "max_gen_toks": new_tokens}
        requests = [Instance("generate_until", {}, (text, options), 0) for text in texts]
        lm.generate_until(requests, disable_tqdm=True)

    return generate_texts


BUILDERS = {
    "book_loop": build_book_loop,
    "book_batched": build_book_batched,
    "generate": build_generate,
    "generate_batch": build_generate_batch,
    "lm_eval": build_lm_eval,
}


def run_baseline(
    baseline, model_directory, device, prompts_path, new_tokens, batch_size, batch_count
):
    """Time `batch_count` batches of median-length prompts, and extrapolate to all prompts.

    A `batch_count` of None runs all prompts.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, padding_side="left")
    generate_texts = BUILDERS[baseline](model_directory, device, tokenizer, new_tokens)
    texts = json.loads(Path(prompts_path).read_text())
    texts.sort(key=lambda text: len(tokenizer.encode(text)))
    prompt_count = min(len(texts), batch_size * (batch_count or len(texts)))
    selected_texts = texts[(len(texts) - prompt_count) // 2 :][:prompt_count]
    start_time = time.perf_counter()
    for start in range(0, prompt_count, batch_size):
        generate_texts(selected_texts[start : start + batch_size])
    seconds = (time.perf_counter() - start_time) * len(texts) / prompt_count
    return {"seconds": seconds, "problems timed": prompt_count}
