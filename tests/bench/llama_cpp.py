"""Measure llama.cpp's throughput on random weights with a given model's dimensions."""

import json

import torch


def _build_model_arguments(workspace, config, dtype="bfloat16"):
    return ["-m", _get_gguf_path(workspace, config, dtype), "-t", torch.get_num_threads()]


def measure_prefill_throughput(workspace, config):
    """Return the best tokens/s over two prompt lengths, with and without flash attention."""
    command = [workspace.options.llama_bench.resolve(), *_build_model_arguments(workspace, config)]
    command += ["-p", "128,512", "-n", 0, "-fa", "0,1"]
    command += ["-r", workspace.options.repeats, "-o", "jsonl"]
    lines = workspace.run_process(command).output.splitlines()
    return max(json.loads(line)["avg_ts"] for line in lines if line.startswith("{"))


def measure_decode_throughput(
    workspace, config, prompt_length, batch_sizes=(32, 64, 96, 128), dtype="bfloat16"
):
    """Return the best batch size of llama-batched-bench, and its tokens/s.

    It runs a few decode steps at the mean context length of a completion of `prompt_length` prompt
    tokens, with and without flash attention.
    """
    step_count, rows = max(8, 48 // max(batch_sizes)), []
    context_length = prompt_length + (workspace.options.new_tokens - step_count) // 2
    executable = workspace.options.llama_bench.resolve().with_name("llama-batched-bench")
    command = [executable, *_build_model_arguments(workspace, config, dtype)]
    command += ["-pps", "-npp", context_length, "-ntg", step_count]
    command += ["-npl", ",".join(map(str, batch_sizes)), "-c", 512 + 256 * max(batch_sizes)]
    for flash_attention in ("on", "off"):
        process = workspace.run_process(
            [*command, "-fa", flash_attention, "--output-format", "jsonl"]
        )
        lines = process.output.splitlines()
        rows += [json.loads(line[line.index("{") :]) for line in lines if '"speed_tg"' in line]
    fastest = max(rows, key=lambda row: row["speed_tg"])
    return fastest["pl"], fastest["speed_tg"]


def _get_gguf_path(workspace, config, dtype):
    path = workspace.directory / f"{config.model_type}-{config.hidden_size}-{dtype}.gguf"
    if not path.exists():
        _write_gguf(path, config, dtype)
    return path


def _write_gguf(path, config, dtype):
    import gguf

    hidden_size, intermediate_size, head_dim = (
        config.hidden_size,
        config.intermediate_size,
        config.head_dim,
    )
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(intermediate_size)
    writer.add_head_count(num_heads)
    writer.add_head_count_kv(num_kv_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    layer_shapes = {
        "attn_norm": (hidden_size,),
        "attn_q": (num_heads * head_dim, hidden_size),
        "attn_k": (num_kv_heads * head_dim, hidden_size),
        "attn_v": (num_kv_heads * head_dim, hidden_size),
        "attn_output": (hidden_size, num_heads * head_dim),
        "ffn_norm": (hidden_size,),
        "ffn_gate": (intermediate_size, hidden_size),
        "ffn_up": (intermediate_size, hidden_size),
        "ffn_down": (hidden_size, intermediate_size),
    }
    if config.model_type == "qwen3":
        layer_shapes |= {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)}
    shapes = {"token_embd": (config.vocab_size, hidden_size), "output_norm": (hidden_size,)}
    for layer_index in range(config.num_hidden_layers):
        shapes |= {f"blk.{layer_index}.{name}": shape for name, shape in layer_shapes.items()}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", torch.ones(shape).numpy())
        elif dtype == "float32":
            writer.add_tensor(f"{name}.weight", (torch.randn(shape) * shape[1] ** -0.5).numpy())
        else:
            matrix = (torch.randn(shape) * shape[1] ** -0.5).bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(f"{name}.weight", matrix, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
