"""The families that have a Hugging Face form."""

from zoo.models import _bert, _gpt2, _llama, _mixtral, _resnet, _vit

FAMILIES = tuple(module.FAMILY for module in (_bert, _gpt2, _llama, _mixtral, _resnet, _vit))
