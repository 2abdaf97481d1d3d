"""What a model of the transformers library loses when it is pickled."""

import sys
from typing import Any


def register_outputs(root: Any) -> None:
    """Lets unpickled models return their hidden states and router logits again.

    A model's `__init__` lists those in a table of its process, which unpickling leaves empty. A
    mixture of experts then drops its auxiliary loss, with no error.
    """
    table = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if table is None:
        return
    for module in root.modules():
        if outputs := getattr(module, "_can_record_outputs", None):
            dict.setdefault(table, str(type(module)), outputs)
