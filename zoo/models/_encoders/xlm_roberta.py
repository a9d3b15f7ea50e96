"""XLM-RoBERTa."""

from jaxtyping import PRNGKeyArray

from zoo.models._encoders import roberta


class XLMRoBERTa(roberta.RoBERTa):
    """RoBERTa for many languages. Only its name in a checkpoint differs.

    Args:
        config: a `RoBERTaConfig`.
        key: for the initial values.
    """

    def __init__(self, config: roberta.RoBERTaConfig, *, key: PRNGKeyArray):
        super().__init__(config, key=key)
