"""Tiny random models, and transformers' own answers to compare with."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nbe brief<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = [
    "the",
    "universe",
    "university",
    "is",
    "what",
    "why",
    "user",
    "system",
    "café",
    "日本語",
    "🙂",
]

_SIZES = {
    "hidden_size": 40,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.3,  # large, so that every token of the prompt sways the reply
}


def tiny_tokenizer(template=CHAT_TEMPLATE):
    """Byte-level, with enough merges that typing rewrites earlier tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(WORDS[:9])] * 2, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template
    )


def tiny_model(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    tokens = {"vocab_size": 290, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(family, **{**_SIZES, **tokens, **changes})
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases start at 0 and gains at 1, which would hide mistakes
            parameter.data += torch.randn_like(parameter) * 0.2
    return model


def save_tiny_model(folder, family="llama", template=CHAT_TEMPLATE, **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return str(folder)


class Reference:
    """Greedy replies from `generate` in float32, sharing no code with earlyfill."""

    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def prompt(self, *texts, system=None, prefix=""):
        """`texts` take turns, from the user's first."""
        messages = [{"role": "system", "content": system}] if system else []
        messages += [
            {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)
        ]
        rendered = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer.encode(rendered + prefix, add_special_tokens=False)

    def continuation(self, prompt, max_tokens):
        ids = torch.tensor([prompt])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
        )
        return output[0, len(prompt) :].tolist()

    def reply(self, *texts, max_tokens, system=None, prefix=""):
        tokens = self.continuation(self.prompt(*texts, system=system, prefix=prefix), max_tokens)
        return prefix + self.tokenizer.decode(tokens, skip_special_tokens=True)
