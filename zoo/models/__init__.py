"""Model families."""

from zoo.models._config import ACTIVATIONS
from zoo.models._decoders.deepseek_v3 import DeepSeekV3, DeepSeekV3Config
from zoo.models._decoders.gemma2 import Gemma2, Gemma2Config
from zoo.models._decoders.gemma3 import Gemma3, Gemma3Config
from zoo.models._decoders.gemma4 import Gemma4, Gemma4Config
from zoo.models._decoders.gpt2 import GPT2, GPT2Config
from zoo.models._decoders.gpt_neox import GPTNeoX, GPTNeoXConfig
from zoo.models._decoders.gpt_oss import GPTOSS, GPTOSSConfig
from zoo.models._decoders.lfm2 import LFM2, LFM2Config
from zoo.models._decoders.llama import Llama, LlamaConfig
from zoo.models._decoders.mixtral import Mixtral, MixtralConfig
from zoo.models._decoders.olmo2 import OLMo2, OLMo2Config
from zoo.models._decoders.olmo3 import OLMo3, OLMo3Config
from zoo.models._decoders.phi3 import Phi3, Phi3Config
from zoo.models._decoders.qwen3_5 import Qwen3_5, Qwen3_5Config
from zoo.models._decoders.qwen3_moe import Qwen3MoE, Qwen3MoEConfig
from zoo.models._decoders.qwen3_next import Qwen3Next
from zoo.models._decoders.smollm3 import SmolLM3, SmolLM3Config
from zoo.models._encoder_decoders.bart import BART, BARTConfig
from zoo.models._encoder_decoders.encoder_decoder import AbstractEncoderDecoder
from zoo.models._encoder_decoders.t5 import T5, T5Config
from zoo.models._encoder_decoders.whisper import Whisper, WhisperConfig
from zoo.models._encoders.bert import BERT, BERTConfig
from zoo.models._encoders.distilbert import DistilBERT, DistilBERTConfig
from zoo.models._encoders.modernbert import ModernBERT, ModernBERTConfig
from zoo.models._encoders.mpnet import MPNet, MPNetConfig
from zoo.models._encoders.roberta import RoBERTa, RoBERTaConfig
from zoo.models._encoders.xlm_roberta import XLMRoBERTa
from zoo.models._formats.extras import (
    GENERATION_LACKED,
    GENERATION_SETTINGS,
    SAMPLING_LACKED,
    Extras,
    Layout,
)
from zoo.models._formats.family import Family, Kind, StoredWeight
from zoo.models._formats.inputs import Input, image_side, inputs_of
from zoo.models._formats.keys import OF_ANY_CONFIG, read_labels, require
from zoo.models._formats.registry import (
    families,
    family_for,
    family_named,
    family_of,
    is_ours,
    register_family,
    text_type_in,
)
from zoo.models._heads import with_classes
from zoo.models._mlp import MLP
from zoo.models._vision.clip import CLIP, CLIPConfig, CLIPTower
from zoo.models._vision.cnn import CNN, CNNConfig
from zoo.models._vision.convnext import ConvNeXt, ConvNeXtConfig
from zoo.models._vision.dinov2 import DINOv2, DINOv2Config
from zoo.models._vision.resnet import ResNet, ResNetConfig
from zoo.models._vision.vit import ViT, ViTConfig, at_size
from zoo.nn import AbstractLanguageModel

# The other names above are for zoo's own packages.
__all__ = [
    "BART",
    "BERT",
    "CLIP",
    "CNN",
    "GPT2",
    "GPTOSS",
    "LFM2",
    "MLP",
    "T5",
    "AbstractEncoderDecoder",
    "AbstractLanguageModel",
    "BARTConfig",
    "BERTConfig",
    "CLIPConfig",
    "CLIPTower",
    "CNNConfig",
    "ConvNeXt",
    "ConvNeXtConfig",
    "DINOv2",
    "DINOv2Config",
    "DeepSeekV3",
    "DeepSeekV3Config",
    "DistilBERT",
    "DistilBERTConfig",
    "Family",
    "GPT2Config",
    "GPTNeoX",
    "GPTNeoXConfig",
    "GPTOSSConfig",
    "Gemma2",
    "Gemma2Config",
    "Gemma3",
    "Gemma3Config",
    "Gemma4",
    "Gemma4Config",
    "LFM2Config",
    "Llama",
    "LlamaConfig",
    "MPNet",
    "MPNetConfig",
    "Mixtral",
    "MixtralConfig",
    "ModernBERT",
    "ModernBERTConfig",
    "OLMo2",
    "OLMo2Config",
    "OLMo3",
    "OLMo3Config",
    "Phi3",
    "Phi3Config",
    "Qwen3MoE",
    "Qwen3MoEConfig",
    "Qwen3Next",
    "Qwen3_5",
    "Qwen3_5Config",
    "ResNet",
    "ResNetConfig",
    "RoBERTa",
    "RoBERTaConfig",
    "SmolLM3",
    "SmolLM3Config",
    "StoredWeight",
    "T5Config",
    "ViT",
    "ViTConfig",
    "Whisper",
    "WhisperConfig",
    "XLMRoBERTa",
    "register_family",
    "with_classes",
]
