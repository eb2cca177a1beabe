"""Generates for a left-padded batch with attn_implementation="attn_tune". The first run downloads the model, 270 MB.

python examples/transformers_generate.py
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attn_tune.integrations.transformers  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "In one sentence, what does a compiler do?"]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="attn_tune", dtype=torch.float32).to(device)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs.to(device), max_new_tokens=24, do_sample=False)
    print(*tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True), sep="\n")


if __name__ == "__main__":
    main()
