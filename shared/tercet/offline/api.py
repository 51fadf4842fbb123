"""The names that `tercet` exports."""

from tercet.offline.inputs import EmbedsPrompt as EmbedsPrompt
from tercet.offline.inputs import TextPrompt as TextPrompt
from tercet.offline.inputs import TokensPrompt as TokensPrompt
from tercet.offline.llm import LLM as LLM
from tercet.offline.outputs import ClassificationOutput as ClassificationOutput
from tercet.offline.outputs import ClassificationRequestOutput as ClassificationRequestOutput
from tercet.offline.outputs import CompletionOutput as CompletionOutput
from tercet.offline.outputs import EmbeddingOutput as EmbeddingOutput
from tercet.offline.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
from tercet.offline.outputs import Logprob as Logprob
from tercet.offline.outputs import PoolingOutput as PoolingOutput
from tercet.offline.outputs import PoolingRequestOutput as PoolingRequestOutput
from tercet.offline.outputs import RequestOutput as RequestOutput
from tercet.offline.outputs import ScoringOutput as ScoringOutput
from tercet.offline.outputs import ScoringRequestOutput as ScoringRequestOutput
from tercet.offline.params import LoRARequest as LoRARequest
from tercet.offline.params import PoolingParams as PoolingParams
from tercet.offline.params import SamplingParams as SamplingParams
from tercet.offline.params import StructuredOutputsParams as StructuredOutputsParams
