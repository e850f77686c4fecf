"""Full-size presets are the published models, and the page on the families is the registry's."""

import pytest
import torch
import transformers

from megatron_lite.models.registry import presets
from tools.write_family_reference import PAGE, family_reference, parameter_count

# In billions, to as many digits as their makers or their files give.
PUBLISHED = {
    **{"llama3-8b": "8.03", "mistral-7b": "7.24", "ministral-8b": "8.02", "qwen3-8b": "8.19"},
    **{"gemma2-2b": "2.61", "gemma2-9b": "9.24", "gemma2-27b": "27.2"},
    **{"gemma3-1b": "1.00", "gemma3-4b": "3.88", "gemma3-12b": "11.8", "gemma3-27b": "27.0"},
    **{"olmo2-7b": "7.30", "olmo2-13b": "13.7", "olmo3-7b": "7.3", "olmo3-32b": "32.2"},
    **{"phi3-mini": "3.82", "phi4": "14.7", "smollm3-3b": "3.08", "granite3.3-8b": "8.17"},
    **{"gpt2-124m": "0.124", "gpt2-xl": "1.558", "gpt3-175b": "174.6", "pythia-6.9b": "6.857", "gpt-neox-20b": "20.6"},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_has_the_published_size_and_exports_as_its_family(name):
    family, options = presets()[name]
    count, digits = parameter_count(name), len(PUBLISHED[name].partition(".")[2])
    assert f"{count / 1e9:.{digits}f}" == PUBLISHED[name]
    stored = family.write_config(family.model.config_class.from_values(options))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stored))
    assert (type(model).__name__, model.num_parameters()) == (family.transformers_class, count)


def test_the_page_is_the_registrys():
    assert PAGE.read_text() == family_reference(), "run python tools/write_family_reference.py"
