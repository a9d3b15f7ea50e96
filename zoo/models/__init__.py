"""Model families."""

from zoo.models._bert import BERT, BERTConfig
from zoo.models._cnn import CNN, CNNConfig
from zoo.models._family import Family, StoredWeight
from zoo.models._gpt2 import GPT2, GPT2Config
from zoo.models._heads import with_classes
from zoo.models._llama import Llama, LlamaConfig
from zoo.models._mixtral import Mixtral, MixtralConfig
from zoo.models._mlp import MLP
from zoo.models._registry import register_family
from zoo.models._resnet import ResNet, ResNetConfig
from zoo.models._vit import ViT, ViTConfig
from zoo.nn._language_model import AbstractLanguageModel

__all__ = [
    "BERT",
    "CNN",
    "GPT2",
    "MLP",
    "AbstractLanguageModel",
    "BERTConfig",
    "CNNConfig",
    "Family",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "Mixtral",
    "MixtralConfig",
    "ResNet",
    "ResNetConfig",
    "StoredWeight",
    "ViT",
    "ViTConfig",
    "register_family",
    "with_classes",
]
