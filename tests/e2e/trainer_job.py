"""Hugging Face's Trainer on a tiny model, with loader workers and gradient accumulation."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class RandomTokens(torch.utils.data.Dataset):
    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        tokens = torch.randint(256, (16,))
        return {"input_ids": tokens, "labels": tokens}


class AnnounceSteps(TrainerCallback):
    def on_step_end(self, arguments, state, control, **others):
        print("step", state.global_step, flush=True)


shape = {"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    ddp_backend="gloo",
    gradient_accumulation_steps=4,
    dataloader_num_workers=1,
    max_steps=20_000,
    report_to=[],
    save_strategy="no",
    disable_tqdm=True,
)
model = GPT2LMHeadModel(GPT2Config(**shape))
Trainer(model, arguments, train_dataset=RandomTokens(), callbacks=[AnnounceSteps()]).train()
