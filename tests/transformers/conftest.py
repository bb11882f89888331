import warnings

import pytest
import torch


@pytest.fixture
def inference():
    """It is an error if transformers' own code takes over unasked."""
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* runs (its eager attention|grouped_mm)")
        yield
