"""OLMo 2 on the Hugging Face hub."""

from zoo.models._decoders import llama_like
from zoo.models._decoders.olmo2 import OLMo2, OLMo2Config
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    Key,
    Keys,
    other_settings,
)

KEYS: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 50304),
    "eos_token_id": Key("eos_id", 50279),
    "attention_bias": "attention_bias",
}
NAMES = (
    llama_like.ATTENTION_NAMES
    | llama_like.DENSE_NAMES
    | {
        "after_attention": "post_attention_layernorm",
        "after_feed_forward": "post_feedforward_layernorm",
    }
)

FAMILY = Family(
    model=OLMo2,
    model_types=("olmo2",),
    read_config=lambda stored, _: OLMo2Config(**llama_like.read(stored, "Olmo2", KEYS)),
    write_config=lambda c: llama_like.write(c, "olmo2", "Olmo2", KEYS),
    names=lambda c: llama_like.names(c, lambda _: NAMES),
    example=lambda n: OLMo2Config(**llama_like.example_sizes(n)),
    other_settings=other_settings(KEYS),
    checkpoints={"olmo2": "allenai/OLMo-2-0425-1B"},
    **llama_like.FAMILY_OPTIONS,
)
