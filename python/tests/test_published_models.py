"""Models from Hugging Face load as the safetensors package loads them, and give the same logits.

`GPUFERRY_TEST_MODELS` names them, with spaces between. Without it nothing is downloaded.
"""

import os
from pathlib import Path

import pytest

import gpuferry


@pytest.mark.parametrize("name", os.environ.get("GPUFERRY_TEST_MODELS", "").split())
def test_it_has_the_same_bits_and_logits(name, torch):
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    device, file = str(gpuferry.get_device()), Path(hf_hub_download(name, "model.safetensors"))
    # From the model's folder in the cache, through its snapshot's links.
    ours, theirs = gpuferry.load(file.parents[2], using="torch"), load_file(file, device)
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert (ours[key].dtype, ours[key].shape) == (expected.dtype, expected.shape)
        assert torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (ours[key], expected)))

    config = transformers.AutoConfig.from_pretrained(name)
    kind, ids = getattr(transformers, config.architectures[0]), torch.arange(9, device=device)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})
    models = kind.from_pretrained(None, config=config, state_dict=ours), kind.from_pretrained(name)
    assert torch.equal(*(model.to(device).eval()(**inputs).logits for model in models))
