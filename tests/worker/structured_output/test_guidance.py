import numpy as np
import pytest

from tercet_worker.structured_output.base import GuideError, GuideSpec
from tercet_worker.structured_output.guidance import GuideCompiler


def test_a_guide_resumes_from_the_output_so_far(chat_folder, hf_tokenizer):
    compiler, eos = GuideCompiler(chat_folder, len(hf_tokenizer)), hf_tokenizer.eos_token_id
    spec, (one, two, three) = GuideSpec("start: /1[23]/", [eos], None), hf_tokenizer.convert_tokens_to_ids([*"123"])

    def allowed_after(*output):
        mask = compiler.submit(spec, output).result().mask()
        return {*np.unpackbits(np.array(mask.bits), bitorder="little").nonzero()[0]}, mask.must_end

    assert allowed_after(one) == ({two, three}, False)
    assert allowed_after(one, three) == ({eos}, True)
    with pytest.raises(GuideError, match="breaks the grammar"):
        allowed_after(two)
