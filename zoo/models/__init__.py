"""Model families."""

from zoo.models._bert import BERT, BERTConfig
from zoo.models._cnn import CNN, CNNConfig
from zoo.models._gpt2 import GPT2, GPT2Config
from zoo.models._heads import with_classes
from zoo.models._llama import Llama, LlamaConfig
from zoo.models._mixtral import Mixtral, MixtralConfig
from zoo.models._mlp import MLP
from zoo.models._resnet import ResNet, ResNetConfig
from zoo.models._vit import ViT, ViTConfig

__all__ = [
    "BERT",
    "CNN",
    "GPT2",
    "MLP",
    "BERTConfig",
    "CNNConfig",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "Mixtral",
    "MixtralConfig",
    "ResNet",
    "ResNetConfig",
    "ViT",
    "ViTConfig",
    "with_classes",
]
