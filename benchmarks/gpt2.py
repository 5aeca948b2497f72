"""Tensor-parallel generation with GPT-2 on 2 ranks, on "jtcoll" beside gloo.

python benchmarks/gpt2.py

It needs transformers, and downloads openai-community/gpt2 (550 MB) on its first run. Each rank has
half of the heads, of the MLPs and of the vocabulary: 24 all-reduces and an all-gather a token.
"""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.utils import logging

MODEL = "openai-community/gpt2"
PROMPT = "The fastest way for two processes to talk is"
TOKENS = 24
ROUNDS = 5
RANKS = 2


class Sharded:
    """Cuts a model down to one rank's share. `group` may change between calls."""

    def __init__(self, model, rank):
        self.group, self._rank, self._vocabulary = None, rank, model.config.vocab_size
        for block in model.transformer.h:
            self._keep_outputs(block.attn.c_attn, fused=3)
            self._keep_inputs(block.attn.c_proj)
            block.attn.num_heads //= RANKS
            block.attn.split_size //= RANKS
            self._keep_outputs(block.mlp.c_fc)
            self._keep_inputs(block.mlp.c_proj)
        padded = nn.functional.pad(model.lm_head.weight, (0, 0, 0, -self._vocabulary % RANKS))
        model.lm_head.weight = self._share(padded, 0)
        model.lm_head.register_forward_hook(self._gather)

    def _share(self, tensor, axis):
        return nn.Parameter(tensor.chunk(RANKS, axis)[self._rank].contiguous().clone())

    def _keep_outputs(self, layer, fused=1):
        for name in ("weight", "bias"):
            share = self._share(getattr(layer, name).unflatten(-1, (fused, -1)), -1)
            setattr(layer, name, nn.Parameter(share.flatten(-2)))
        layer.nf //= RANKS

    def _keep_inputs(self, layer):
        layer.weight = self._share(layer.weight, 0)
        layer.bias = nn.Parameter(layer.bias / RANKS)
        layer.register_forward_hook(lambda _, __, out: dist.all_reduce(out, group=self.group))

    def _gather(self, _, __, logits):
        parts = [torch.empty_like(logits) for _ in range(RANKS)]
        dist.all_gather(parts, logits, group=self.group)
        return torch.cat(parts, -1)[..., : self._vocabulary]


def generate(model, prompt):
    """Returns the greedy tokens, and the milliseconds for each."""
    start = time.perf_counter()
    output = model.generate(
        **prompt, do_sample=False, max_new_tokens=TOKENS, pad_token_id=model.config.eos_token_id
    )
    tokens = output[0, prompt.input_ids.shape[1] :].tolist()
    return tokens, (time.perf_counter() - start) / len(tokens) * 1e3


@torch.no_grad()
def measure(rank, folder):
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), GPT2LMHeadModel.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    expected, _ = generate(model, prompt)

    sharded = Sharded(model, rank)
    dist.init_process_group("jtcoll", f"file://{folder}/store", rank=rank, world_size=RANKS)
    groups = {"jtcoll": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    times = {name: [] for name in groups}
    # The two take turns, so that a change in the machine's load falls on both.
    for _ in range(ROUNDS):
        for name, sharded.group in groups.items():
            tokens, milliseconds = generate(model, prompt)
            if tokens != expected:
                raise SystemExit(f"{name} gave {tokens}, and the whole model {expected}.")
            times[name].append(milliseconds)
    dist.destroy_process_group()
    if rank == 0:
        ours, gloos = map(statistics.median, times.values())
        print(f"Both give the unsharded model's tokens: {PROMPT + tokenizer.decode(expected)!r}")
        print(
            f"median ms a token: jtcoll {ours:.1f}, gloo {gloos:.1f}, {gloos / ours:.2f}x as fast"
        )


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(measure, (folder,), RANKS, start_method="fork")
